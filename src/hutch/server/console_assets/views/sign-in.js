// What a tab without a token shows.

import { input, snippet } from "../controls.js";
import { el, fill } from "../dom.js";
import { signIn } from "../session.js";

export function signInView(parent, reason) {
  const pasted = input("token", "Token", {
    type: "password",
    required: true,
    placeholder: "hutch_…",
    pattern: "\\s*[!-~]+\\s*",
    title: "A token has no spaces or accents.",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    signIn(pasted.value.trim());
  };
  const card = el(
    "div.card",
    {},
    el("img", { src: "/console/logo.svg", alt: "", width: 40, height: 40 }),
    el("h1", {}, "Sign in to Hutch"),
    el("p", {}, "Run this where the host runs. It opens the console, signed in."),
    snippet("hutch ui"),
    el("p.or", {}, "or paste a token"),
    el("form.line-form", { onsubmit }, pasted, el("button.button.primary", {}, "Sign in")),
    el("p.problem", { role: "alert" }, reason),
  );
  document.title = "Sign in · Hutch";
  fill(parent, el("main.sign-in", {}, card));
  pasted.focus();
}
