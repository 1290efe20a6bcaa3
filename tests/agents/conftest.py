def pytest_configure(config):
    for marker in ("benchmark", "vcr"):
        config.addinivalue_line("markers", f"{marker}: on parts of langchain-tests that are imported and not run")
