// Words and numbers. Whatever comes from the server or the user goes into the page as text, never as markup.

const byId = (id) => document.getElementById(id);
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 }).format;
const compact = new Intl.NumberFormat("en", { notation: "compact" }).format;
const clockTime = new Intl.DateTimeFormat("en", { timeStyle: "medium", hourCycle: "h23" }).format;
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const layoutName = (layout) => (layout === "switching" ? layout : layout.toUpperCase());
const sentence = (text) => (/[.!?]$/.test(text) ? text : `${text}.`);

function duration(seconds) {
  const units = { d: 86400, h: 3600, min: 60 };
  const [unit, length] = Object.entries(units).find(([, length]) => seconds >= length) ?? ["s", 1];
  return `${Math.floor(Math.max(seconds, 0) / length)} ${unit}`;
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// Writing the same text again would undo a selection, and make a screen reader repeat an alert.
function say(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

function press(group, value) {
  for (const button of group.children) button.setAttribute("aria-pressed", button.value === value);
}
