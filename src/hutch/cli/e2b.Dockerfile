# What `hutch e2b setup` builds. The first image is any that has apt-get.
ARG FROM
FROM $FROM AS base
ARG PIP_INDEX_URL PIP_TRUSTED_HOST NPM_CONFIG_REGISTRY DEBIAN_FRONTEND=noninteractive
RUN apt-get update && apt-get install --yes --no-install-recommends \
        build-essential ca-certificates curl git jq nodejs npm procps unzip wget \
        $(command -v python3 >/dev/null || echo python3-dev python3-pip python3-venv python-is-python3) \
    && rm -rf /usr/lib/python3*/EXTERNALLY-MANAGED /var/lib/apt/lists/*
# As on E2B, `user` may install into /usr/local.
RUN { id user >/dev/null 2>&1 || useradd --create-home --shell /bin/bash user; } \
    && mkdir -p /code && find /code /usr/local -type d -exec chmod 777 {} +

FROM base AS code-interpreter-v1
ARG PIP_INDEX_URL PIP_TRUSTED_HOST NPM_CONFIG_REGISTRY DEBIAN_FRONTEND=noninteractive
RUN python3 -m pip install --no-cache-dir --root-user-action ignore \
        beautifulsoup4 e2b-charts ipython matplotlib numpy openpyxl pandas pillow plotly requests scikit-learn scipy \
        seaborn sympy \
    && npm install --global --cache /tmp/npm typescript@5 && rm -rf /tmp/npm \
    && find /usr/local -type d ! -perm 777 -exec chmod 777 {} +
ARG PACKAGES
RUN [ -z "$PACKAGES" ] || { apt-get update && apt-get install --yes --no-install-recommends $PACKAGES; } \
    && rm -rf /var/lib/apt/lists/*
