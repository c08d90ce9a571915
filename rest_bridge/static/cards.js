// A question's card: what is typed in it, and the answer beside it.
// Text reaches the page only through textContent and value, so it is never markup.
import { Problem } from "./problems.js";

const KINDS = {
  choice: { title: "Choice", item: "option", hint: "One option a line. After “: ” a description may follow." },
  noul: { title: "Yes or no" },
  score: { title: "Scale", item: "level", hint: "One level a line, from low to high." },
  classifier: { title: "Classifier, as NAME or NAME@VERSION" },
};

export const find = (selector, root = document) => root.querySelector(selector);
export const all = (selector) => [...document.querySelectorAll(selector)];
const fromTemplate = (id) => find(id).content.firstElementChild.cloneNode(true);

export function newCard(type, instructions = "", lines = "") {
  const card = fromTemplate("#question");
  card.dataset.type = type;
  find(".kind", card).textContent = KINDS[type].title;
  find(type === "classifier" ? ".instructions" : ".name", card).remove();
  find(".instructions, .name", card).value = instructions;
  find(".lines", card).value = lines;
  if (KINDS[type].hint) find(".hint", card).textContent = KINDS[type].hint;
  else find(".listed", card).remove();
  return card;
}

export const typedIn = (card) => [card.dataset.type, find(".instructions, .name", card).value, find(".lines", card)?.value ?? ""];

// A colon ends the name only before a space or the line's end, so “10:30” and a URL stay whole.
function readOption(line) {
  const colon = line.search(/:(\s|$)/);
  return colon < 0 ? { name: line, description: null } : { name: line.slice(0, colon).trim(), description: line.slice(colon + 1).trim() || null };
}

// `most` is how many lines the server takes for each type.
export function readQuestion(card, id, most) {
  const [type, instructions, text] = typedIn(card);
  const { title, item } = KINDS[type];
  const lines = text.split("\n").map((line) => line.trim()).filter(Boolean);
  const options = lines.map(type === "choice" ? readOption : (name) => ({ name, description: null }));
  if (!instructions.trim()) throw new Problem(type === "classifier" ? "Name a classifier." : "Write the question.", id);
  if (item && !lines.length) throw new Problem(`List the ${item}s, one a line.`, id);
  if (lines.length > most[type]) throw new Problem(`A ${title.toLowerCase()} can have at most ${most[type]} ${item}s.`, id);
  for (const [place, { name }] of options.entries()) {
    if (!name) throw new Problem(`The option “${lines[place]}” needs a name before its colon.`, id);
    if (type === "choice" && options.findIndex((other) => other.name === name) < place) throw new Problem(`The option “${name}” is listed twice.`, id);
  }
  return { id, type, instructions: type === "classifier" ? instructions.trim() : instructions, options, card };
}

// `classifiers` is a Map from each name to its live version and that version's question.
export function showClassifiersQuestion(card, classifiers) {
  const typed = find(".name", card)?.value.trim();
  if (typed === undefined) return;
  const [, name, version] = (!classifiers.has(typed) && typed.match(/^(.*)@(\d+)$/s)) || [typed, typed];
  const live = classifiers.get(name);
  const instructions = live?.question.instructions ?? "";
  const whose = live && version && Number(version) !== live.version ? `The live version, ${live.version}, asks:\n` : "";
  find(".asks", card).textContent = whose + asText(instructions);
}

const asText = (content) => (typeof content === "string" ? content : JSON.stringify(content));

// Isolated, so that a right-to-left name cannot reorder the figures beside it.
const isolated = (text) => Object.assign(document.createElement("bdi"), { textContent: text });

// `fit` is what X-Scorer-Fits-By-Question says of this question, if anything.
export function showAnswer({ options, card }, answer, fit) {
  const { type, probabilities } = answer;
  const names = options.length ? options.map(({ name }) => name) : Object.values(answer.legend ?? Object.keys(probabilities ?? {}));
  const shares =
    type === "noul"
      ? [["yes", answer.noul], ["no", 1 - answer.noul]]
      : names.map((name, index) => [name, probabilities[type === "score" ? index : name]]);
  const verdict = {
    choice: () => answer.choice,
    noul: () => (answer.noul >= 0.5 ? "yes" : "no"),
    score: () => `${answer.score.toFixed(2)} on 0 to ${names.length - 1}`,
  }[type]();
  const heading = document.createElement("p");
  const confidence = answer.confidence ?? Math.abs(2 * answer.noul - 1);
  const fitted = fit && (fit === "type-temperature" ? "fitted temperature" : `fitted by ${fit}`);
  const flags = [answer.version ? `version ${answer.version}` : fitted, answer.out_of_scope && "out of scope", answer.needs_review && "needs review"];
  heading.append(isolated(verdict), ["", `confidence ${confidence.toFixed(2)}`, ...flags.filter(Boolean)].join(" · "));
  const bars = shares.map(([name, share]) => {
    const bar = fromTemplate("#bar");
    find("span", bar).textContent = find("meter", bar).ariaLabel = asText(name);
    find("meter", bar).value = share;
    find("output", bar).textContent = `${(100 * share).toFixed(1)}%`;
    return bar;
  });
  find(".answer", card).replaceChildren(heading, ...bars);
}
