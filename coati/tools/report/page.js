// The report's script: it shows the samples, and follows a live run. A sample's text is only ever made a text node.
"use strict";

const GROUPS_SHOWN = 10;
const POLL_MS = 1000;
const IDLE_MS = 2000;
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const form = document.getElementById("filters");
const list = document.getElementById("groups");
const live = document.getElementById("live");

// Reading the samples.

const logs = new Map();
const unpacked = new Map();

/** The groups of the log with this number, from its index. Each sample knows where its text is packed. */
function groupsOf(number) {
  if (logs.has(number)) return logs.get(number);
  const groups = [];
  for (const index of all(".index", all(".log")[number])) {
    const block = index.nextElementSibling;
    JSON.parse(index.textContent).forEach(([step, task, group, reward, cut], place) => {
      const last = groups.at(-1);
      if (!last || last.step !== step || last.task !== task || last.group !== group) {
        groups.push({ step, task, group, id: groups.length, samples: [] });
      }
      groups.at(-1).samples.push({ reward, cut, block, place });
    });
  }
  logs.set(number, groups);
  return groups;
}

async function unpack(block) {
  const bytes = Uint8Array.from(atob(block.textContent), letter => letter.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

async function withText(sample) {
  if (!unpacked.has(sample.block)) unpacked.set(sample.block, unpack(sample.block));
  return { ...sample, ...(await unpacked.get(sample.block))[sample.place] };
}

// Choosing and showing them.

const ORDERS = {
  newest: (a, b) => b.step - a.step,
  oldest: (a, b) => a.step - b.step,
  lowest: (a, b) => (a.lowest > b.lowest) - (a.lowest < b.lowest),
  highest: (a, b) => (a.highest < b.highest) - (a.highest > b.highest),
};
let found = [];
let first = 0;
let drawings = 0;

function filter() {
  const { task, lowest, highest, cut, step, order } = Object.fromEntries(new FormData(form));
  const passes = sample =>
    (cut === "" || sample.cut === +cut) &&
    (lowest === "" || (sample.reward !== null && sample.reward >= +lowest)) &&
    (highest === "" || (sample.reward !== null && sample.reward <= +highest));
  found = [];
  for (const group of groupsOf(form.elements.log.selectedIndex)) {
    if ((task && group.task !== task) || (step !== "" && group.step !== +step)) continue;
    group.passing = group.samples.filter(passes);
    group.lowest = group.passing.reduce((least, { reward }) => Math.min(least, reward ?? Infinity), Infinity);
    group.highest = group.passing.reduce((most, { reward }) => Math.max(most, reward ?? -Infinity), -Infinity);
    if (group.passing.length) found.push(group);
  }
  found.sort(ORDERS[order]);
  first = 0;
}

function listTasks(chosen) {
  const tasks = [...new Set(groupsOf(form.elements.log.selectedIndex).map(group => group.task))].sort();
  form.elements.task.replaceChildren(new Option("all", ""), ...tasks.map(task => new Option(task, task)));
  form.elements.task.value = tasks.includes(chosen) ? chosen : "";
}

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

const rounded = value => (value === null ? "-" : String(+value.toPrecision(Math.abs(value) < 1 ? 3 : 4)));
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const extra = ([name, text]) => element("div", "extra", element("b", "", name), " ", text);
const picture = src => Object.assign(new Image(), { src, alt: "A small copy of an image" });
const pictures = urls => (urls ? [element("div", "images", ...urls.map(picture))] : []);
const notesOf = sample => Object.entries(sample.notes).filter(([name]) => name !== "ended");

function replyCard(sample, shared) {
  const facts = [element("b", "", `reward ${rounded(sample.reward)}`)];
  if (sample.advantage !== null) facts.push(`, advantage ${rounded(sample.advantage)}`);
  if (sample.cut) facts.push(", ", element("mark", "", "cut off"));
  const standing = sample.advantage > 0 ? " better" : sample.advantage < 0 ? " worse" : "";
  const notes = notesOf(sample).filter(([name]) => !shared.has(name));
  const text = element("div", "completion", ...(sample.reply ? [sample.reply] : []));
  const below = [...pictures(sample.later_images), ...notes.map(extra)];
  return element("div", `reply${standing}`, element("small", "", ...facts), text, ...below);
}

async function groupCard(group) {
  const samples = await Promise.all(group.passing.map(withText));
  // What all replies have alike, such as the row's columns and a judge's reasons, is shown once.
  const shared = new Map(notesOf(samples[0]).filter(([name, text]) => samples.every(s => s.notes[name] === text)));
  const title = [`Step ${group.step}`];
  if (group.task !== "default") title.push(`task ${group.task}`);
  if (typeof group.group === "number") title.push(`group ${group.group}`);
  if (samples.length < group.samples.length) title.push(`${samples.length} of its ${group.samples.length} replies`);
  const prompt = element("div", "prompt", samples[0].prompt);
  const replies = element("div", "replies", ...samples.map(sample => replyCard(sample, shared)));
  const given = [...pictures(samples[0].images), prompt, ...[...shared].map(extra)];
  return element("article", "group", element("h4", "", title.join(", ")), ...given, replies);
}

async function draw() {
  const drawing = ++drawings;
  const shown = found.slice(first, first + GROUPS_SHOWN);
  unpacked.clear();
  const cards = await Promise.all(shown.map(groupCard));
  if (drawing !== drawings) return; // the reader has asked for something else meanwhile
  list.replaceChildren(...cards);
  const samples = found.reduce((sum, group) => sum + group.passing.length, 0);
  const range = `${first + 1} to ${first + shown.length} of ${counted(found.length, "group")}`;
  form.elements.count.value = samples ? `${range}, ${counted(samples, "sample")}` : "No sample passes the filters.";
  form.elements.previous.disabled = first === 0;
  form.elements.next.disabled = first + GROUPS_SHOWN >= found.length;
}

async function drawFromTheTop() {
  await draw();
  const top = form.parentElement.getBoundingClientRect().top;
  if (top < 0) scrollBy(0, top);
}

function turnPage(by) {
  first = Math.max(0, first + by);
  drawFromTheTop();
}

// Following a live run. The page is loaded again when there is a newer one, and takes the reader's place along.

const BOXES = ".prompt, .completion, .extra";
const fields = () => (form ? all("[name]:is(input, select)", form) : []);
const landmarks = () => all("h1, h2, h3, summary, #groups");
const nameOf = mark => mark.id || mark.textContent;
const saved = history.state ?? {};
let newest = saved.newest;
let busyAt = -Infinity;

function place() {
  // Findings and charts may appear above the reader, so the place is measured from the last heading before it.
  const passed = landmarks().filter((mark, number) => !number || mark.getBoundingClientRect().top < innerHeight / 2);
  const mark = passed.at(-1);
  return {
    newest,
    filters: Object.fromEntries(fields().map(field => [field.name, field.value])),
    focus: document.activeElement?.name,
    // A reader who has scrolled or paged into the samples keeps them. Others get the newest.
    group: first > 0 || list?.getBoundingClientRect().top < 0 ? found[first]?.id : undefined,
    open: all("details").map(details => details.open),
    boxes: all(BOXES).map(box => box.scrollTop),
    mark: [nameOf(mark), passed.filter(other => nameOf(other) === nameOf(mark)).length - 1],
    top: mark.getBoundingClientRect().top,
  };
}

function returnToPlace() {
  all("details").forEach((details, number) => (details.open = saved.open[number] ?? details.open));
  all(BOXES).forEach((box, number) => (box.scrollTop = saved.boxes[number] ?? 0));
  const mark = landmarks().filter(mark => nameOf(mark) === saved.mark[0])[saved.mark[1]];
  if (mark) scrollBy(0, mark.getBoundingClientRect().top - saved.top);
  fields().find(field => field.name === saved.focus)?.focus({ preventScroll: true });
}

/** The script that `--watch` writes calls this with the newest page's version. It is "" once that script is gone. */
function follow(version) {
  live.lastElementChild.textContent = version ? "Follow the run" : "Follow the run (coati report has stopped)";
  const isChoosing = CSS.supports("selector(:open)") && document.querySelector("select:open");
  const isBusy = performance.now() - busyAt < IDLE_MS || String(getSelection()) || isChoosing;
  if (version === live.dataset.version || version === newest || isBusy || !live.firstElementChild.checked) return;
  newest = version;
  history.scrollRestoration = "manual";
  history.replaceState(place(), "");
  location.reload();
}

function poll() {
  const script = Object.assign(document.createElement("script"), { src: `./${live.dataset.file}?${Date.now()}` });
  script.onload = script.onerror = event => {
    if (event.type === "error") follow("");
    script.remove();
    setTimeout(poll, POLL_MS);
  };
  document.head.append(script);
}

async function start() {
  if (form) {
    for (const field of fields()) field.value = saved.filters?.[field.name] ?? field.value;
    form.elements.log.selectedIndex = Math.max(0, form.elements.log.selectedIndex);
    listTasks(saved.filters?.task);
    filter();
    first = Math.max(0, found.findIndex(group => group.id === saved.group));
    form.onsubmit = event => event.preventDefault();
    form.oninput = event => {
      if (event.target.name === "log") listTasks(form.elements.task.value);
      filter();
      drawFromTheTop();
    };
    form.elements.previous.onclick = () => turnPage(-GROUPS_SHOWN);
    form.elements.next.onclick = () => turnPage(GROUPS_SHOWN);
    await draw();
  }
  if (saved.mark) returnToPlace();
  history.replaceState(null, "");
  history.scrollRestoration = "auto";
  if (live) {
    for (const kind of ["input", "keydown", "pointerdown", "scroll"]) {
      addEventListener(kind, () => (busyAt = performance.now()), { capture: true, passive: true });
    }
    poll();
  }
}

start();
