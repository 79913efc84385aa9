// The page's data, and small helpers for its elements. Users' text is only ever set as text, never as HTML.

const find = (selector) => document.querySelector(selector);
const data = JSON.parse(find("#data").textContent);

const STATUS_COLORS = new Map(
  Object.entries({
    waiting: "#c3c8d0",
    "not run": "#c3c8d0",
    cancelled: "#8a8f99",
    killed: "#b59a3c",
    interrupted: "#b59a3c",
    pruned: "#a78bda",
    suspect: "#c2258f",
    failed: "#dc4545",
    running: "#2b9fd8",
    done: "#2a9d6f",
  }),
);
const BEST_COLOR = "#f59300";
const DIMMED_COLOR = "#b8bec8";

// Children that are false, null or empty are left out.
function element(tag, properties, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("aria-")) made.setAttribute(name, value);
    else made[name] = value;
  }
  made.append(...children.filter(Boolean));
  return made;
}

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

const note = (text) => element("p", { className: "note" }, text);

function withDot(color, ...children) {
  const label = element("span", { className: "dotted" }, ...children);
  label.style.setProperty("--color", color);
  return label;
}

// A browser scrolls to the focus only if that is outside the box, and not if the pinned first column covers it.
function keepFocusUncovered(box) {
  box.addEventListener("focusin", ({ target }) => {
    if (!target.matches(":focus-visible")) return;
    const pinned = target.closest("tr")?.firstChild;
    box.style.scrollPaddingLeft = `${!pinned || pinned.contains(target) ? 0 : pinned.offsetWidth + 4}px`;
    target.scrollIntoView({ block: "nearest", inline: "nearest" });
  });
}

function copyButton(text, label = "Copy") {
  const button = element("button", { className: "copy", "aria-live": "polite" }, label);
  button.onclick = () => {
    // navigator.clipboard is missing where the page is served over plain HTTP, as from a cluster's login node.
    const source = element("textarea", { className: "copied", value: text, readOnly: true });
    document.body.append(source);
    source.select();
    button.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    source.remove();
    button.focus();
    setTimeout(() => (button.textContent = label), 1500);
  };
  return button;
}
