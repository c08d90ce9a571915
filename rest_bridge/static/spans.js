// The text that was scanned, with an answer's span marked. It is made of text nodes, never markup.

const element = (tag, textContent, more) => Object.assign(document.createElement(tag), { textContent }, more);

// Large numbers keep their digits, in a browser that can do that.
const parsed = (text) => JSON.parse(text, (_, value, found) => (typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(found.source) : value));

// Dots join nested keys, and a key may have dots of its own.
function valueAt(value, field) {
  if (typeof value !== "object" || value === null) return undefined;
  if (Object.hasOwn(value, field)) return value[field];
  const above = Object.keys(value).filter((key) => field.startsWith(`${key}.`));
  return above.map((key) => valueAt(value[key], field.slice(key.length + 1))).find((found) => found !== undefined);
}

// What a span counts: a list's items, or code points, which a string's own indexes are not.
function unitsOf(value) {
  if (Array.isArray(value)) return value.map((item) => `${JSON.stringify(item)}\n`);
  return [...(typeof value === "string" ? value : JSON.stringify(value))];
}

export function showSpan(place, { state, isJson }, { span: [start, stop], field }) {
  const whole = isJson ? parsed(state) : state;
  const value = field === undefined ? whole : valueAt(whole, field);
  const units = unitsOf(value);
  const caption = element("figcaption", `The likeliest part: ${Array.isArray(value) ? "items" : "characters"} ${start} to ${stop}`);
  if (field !== undefined) caption.append(" of ", element("bdi", field));
  const mark = element("mark", units.slice(start, stop).join(""));
  const text = element("blockquote", "", { dir: "auto", tabIndex: 0 });
  text.append(units.slice(0, start).join(""), mark, units.slice(stop).join(""));
  place.replaceChildren(caption, text);
  text.scrollTop = mark.offsetTop - text.clientHeight / 4;
}
