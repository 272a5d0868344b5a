// The image browser. browser.py describes its data. Users' text only ever enters as textContent.
(async () => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("browser-data").textContent);
  const ROWS_AT_A_TIME = 100;
  const LONGEST_UNWRAPPED = 30; // letters of an image's name
  const LOSSES = ["vanished", "mislocalised", "mislabelled"];
  const STYLES = { ...data.styles, "under the threshold": ["#999999", [1, 3]], "ground truth": ["#00ff66", [8, 3]] };
  for (const type of data.errorTypes) STYLES[type] = ["#ff00ff", []];
  const state = {
    row: null, // the chosen attack
    clean: null, // an entry for each image
    attacked: null,
    listed: [], // the attacked entries that pass the filters, with only the chosen class's boxes
    shown: 0, // how many of those are in the table
    image: null,
    isPicked: false, // the user has chosen that image
    centre: [0.5, 0.5],
  };

  const className = (label) => data.classes[label] ?? String(label);
  const count = (boxes, ...kinds) => boxes.filter((box) => kinds.includes(box.kind)).length;
  const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
  const chosenClass = () => (byId("class").value === "" ? null : Number(byId("class").value));
  const isOfClass = (box) => chosenClass() === null || box.trueLabel === chosenClass();
  const hasError = (box) => (byId("error").value ? box.error === byId("error").value : Boolean(box.error));

  // Counts these words among the values, as "vanished (2), mislabelled (1)".
  function tally(words, values) {
    const counts = words.map((word) => [word, values.filter((value) => value === word).length]);
    return counts.filter(([, number]) => number).map(([word, number]) => `${word} (${number})`).join(", ");
  }

  function add(parent, tag, attributes = {}, text = "") {
    const isDrawn = tag === "svg" || parent instanceof SVGElement;
    const child = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
    child.textContent = text;
    return parent.appendChild(child);
  }

  function readBox([x, y, width, height, score, label, kind, error]) {
    return { x, y, width, height, score: score / 1000, label, trueLabel: label, kind: data.kinds[kind], error: data.errorTypes[error] };
  }

  async function entriesOf(row) {
    const bytes = Uint8Array.from(atob(row.entries), (char) => char.charCodeAt(0));
    const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return (await new Response(unpacked).json()).map((entry, image) => {
      const [objects, found, weak] = [entry.objects, entry.found, entry.weak].map((boxes) => boxes.map(readBox));
      found.forEach((box, index) => Object.assign(box, { path: entry.paths[index], trueLabel: entry.trueLabels[index] }));
      return { ...entry, image, objects, found, weak };
    });
  }

  // Returns an entry with only the boxes of the chosen class, and their counts.
  function filtered(entry) {
    const objects = entry.objects.filter(isOfClass);
    const found = entry.found.filter(isOfClass);
    const lost = count(objects, ...LOSSES);
    const errors = [...objects, ...found].filter(hasError).map((box) => box.error);
    return {
      ...entry,
      objects,
      found,
      lost,
      atStake: lost + count(objects, "kept"),
      fabricated: count(found, "fabricated"),
      losses: tally(LOSSES, objects.map((box) => box.kind)),
      errorCount: errors.length,
      errors: tally(data.errorTypes, errors),
    };
  }

  async function chooseRow() {
    const row = data.rows[byId("row").value];
    const entries = await entriesOf(row);
    if (row !== data.rows[byId("row").value]) return; // another was chosen meanwhile
    Object.assign(state, { row, attacked: entries });
    list();
    open(state.image ?? state.listed[0]?.image);
  }

  function chooseFilter() {
    list();
    const isListed = state.listed.some((entry) => entry.image === state.image);
    state.isPicked &&= isListed;
    open(state.isPicked ? state.image : state.listed[0]?.image);
  }

  function list() {
    const error = byId("error").value;
    // The image score is of all classes together.
    const fall = (entry) => (chosenClass() === null ? state.clean[entry.image].score - entry.score : 0);
    const orders = {
      lost: (a, b) => b.lost - a.lost || fall(b) - fall(a),
      fabricated: (a, b) => b.fabricated - a.fabricated,
      errors: (a, b) => b.errorCount - a.errorCount,
      name: (a, b) => data.images[a.image][0].localeCompare(data.images[b.image][0], "en", { numeric: true }),
    };
    const hasClass = (entry) => chosenClass() === null || entry.objects.length || entry.found.length;
    const isListed = (entry) => (error ? entry.errorCount : hasClass(entry));
    state.listed = state.attacked.map(filtered).filter(isListed).sort(orders[byId("order").value]);
    state.shown = 0;
    const withError = error ? `, with an error of the type ${error}` : "";
    byId("count").textContent = `${state.row.title}: ${state.listed.length} of ${counted(data.images.length, "image")}${withError}${ofClass(", counting only")}.`;
    byId("list").querySelector("tbody").replaceChildren();
    byId("list").scrollTop = 0;
    listUpTo(ROWS_AT_A_TIME);
  }

  function ofClass(opening) {
    return chosenClass() === null ? "" : `${opening} the class ${className(chosenClass())}`;
  }

  function listUpTo(end) {
    for (const entry of state.listed.slice(state.shown, end)) {
      const line = add(byId("list").querySelector("tbody"), "tr", { "data-image": entry.image });
      const [name] = data.images[entry.image];
      add(add(line, "td", { class: name.length > LONGEST_UNWRAPPED ? "wrapped" : "" }), "button", { type: "button" }, name);
      add(line, "td", { class: "number" }, `${entry.lost} of ${entry.atStake}`);
      add(line, "td", { class: "number" }, entry.fabricated);
      add(line, "td", { class: "wrapped" }, entry.losses);
      add(line, "td", { class: "wrapped" }, entry.failed ? "FAILED" : entry.errors);
      line.onclick = () => {
        state.isPicked = true;
        open(entry.image);
      };
    }
    state.shown = Math.max(state.shown, end);
    byId("more").hidden = state.shown >= state.listed.length;
  }

  function open(image) {
    if (image !== state.image) state.centre = [0.5, 0.5];
    state.image = image;
    byId("viewer").hidden = image === undefined;
    if (image === undefined) return;
    listUpTo(state.listed.findIndex((entry) => entry.image === image) + 1);
    byId("list").querySelector(".chosen")?.classList.remove("chosen");
    const line = byId("list").querySelector(`[data-image="${image}"]`);
    if (line) reveal(line);
    byId("caption").textContent = describe(filtered(state.attacked[image]));
    draw();
  }

  // Marks a line of the list, and scrolls the list to it without moving the page.
  function reveal(line) {
    const list = byId("list");
    const header = list.querySelector("thead").offsetHeight;
    const leastScroll = line.offsetTop + line.offsetHeight - list.clientHeight;
    line.classList.add("chosen");
    list.scrollTop = Math.min(Math.max(list.scrollTop, leastScroll), line.offsetTop - header);
  }

  function describe(entry) {
    const name = data.images[entry.image][0];
    if (entry.failed) return `${name} failed, and counts as an image without detections.`;
    if (state.row === data.rows[0]) return `${name}: ${entry.atStake} of ${counted(entry.objects.length, "object")}${ofClass(" of")} found.`;
    const which = state.row.moved ? "still in the frame" : "found on the clean image";
    const lost = `lost ${entry.lost} of the ${counted(entry.atStake, "object")}${ofClass(" of")} ${which}`;
    return `Under ${state.row.title}, ${name} ${lost}${entry.losses && `: ${entry.losses}`}.`;
  }

  function draw() {
    const entry = state.attacked[state.image];
    const picture = (name) => data.pictures[`${name}/${state.image}`];
    const [change, saved] = ["change", "saved"].map((kind) => data.pictures[`${entry.key}/${state.image}/${kind}`]);
    const notKept = "The attacked pixels were not kept (see --save-images)";
    const clean = [picture("clean"), ""];
    const attacked = [[byId("change").checked && change, ""], [saved, ""], [picture(entry.key), ""]];
    // Boxes that the attack has moved would not fit the clean image.
    if (!state.row.moved) attacked.push([clean[0], `${notKept}, so the boxes are drawn on the clean image.`]);
    byId("score-value").textContent = Number(byId("score").value).toFixed(2);
    byId("change-label").hidden = !change;
    byId("panes").classList.toggle("large", byId("large").checked);
    byId("attacked").hidden = state.row === data.rows[0];
    drawPane(byId("clean"), "Clean", state.clean[state.image], [clean]);
    drawPane(byId("attacked"), state.row.title, entry, attacked);
  }

  function drawPane(pane, title, entry, pictures) {
    const [, width, height] = data.images[entry.image];
    const svg = pane.querySelector("svg");
    pane.querySelector("figcaption").textContent = title;
    svg.replaceChildren();
    svg.style.aspectRatio = `${width} / ${height}`;
    showFirstThatLoads(pane, add(svg, "image", { width, height, preserveAspectRatio: "none" }), pictures);

    const { objects, detections } = visibleBoxes(entry);
    const boxes = [...objects, ...detections];
    for (const box of boxes.filter((box) => box.isFaint)) drawBox(add(svg, "g", { class: "faint" }), box);
    for (const box of boxes.filter((box) => !box.isFaint)) drawBox(add(svg, "g", { class: box.kind === box.error ? "error" : "" }), box);
    const pixel = width / Number(byId("zoom").value) / (svg.clientWidth || width);
    const [namedObjects, namedDetections] = [objects, detections].map((side) => side.filter((box) => !box.isFaint));
    if (byId("names").checked) drawNames(svg, namedDetections.sort((a, b) => b.score - a.score), namedObjects, 12 * pixel);
    drawLegend(pane.querySelector(".legend"), [...namedObjects, ...namedDetections]);
    const errors = filtered(entry).errors;
    pane.querySelector(".errors").textContent = errors && !byId("error").value ? `Error types: ${errors}` : "";
    frame(svg);
  }

  // Returns the boxes to draw. Those that the filters leave out are faint, and an error's kind is its type.
  function visibleBoxes(entry) {
    const error = byId("error").value;
    const withKind = (kind) => (box) => ({ ...box, kind, error: undefined });
    function highlighted(box) {
      const isError = box.error === error;
      const isLeftOut = Boolean(error) && !isError && box.kind !== "ground truth";
      return { ...box, kind: isError ? error : box.kind, isFaint: isLeftOut || !isOfClass(box) };
    }
    // The slider has two decimals, and at the run's threshold it shows exactly the boxes that count.
    const least = Number(byId("score").value);
    const isAtThreshold = Math.abs(least - data.threshold) < 0.005;
    const weak = entry.weak.map(withKind("under the threshold"));
    const detections = isAtThreshold ? entry.found : [...weak, ...entry.found].filter((box) => box.score >= least);
    const truth = byId("truth").checked ? entry.objects.map(withKind("ground truth")) : [];
    const undetected = entry.objects.filter((box) => box.kind === "vanished" || box.error === error);
    return { objects: [...truth, ...undetected].map(highlighted), detections: detections.map(highlighted) };
  }

  function drawBox(group, { x, y, width, height, kind, path }) {
    if (path) add(group, "path", { d: path, stroke: STYLES[kind][0] });
    add(group, "rect", { x, y, width, height, class: "shadow" });
    add(group, "rect", { x, y, width, height, ...stroke(kind) });
  }

  function showFirstThatLoads(pane, element, pictures) {
    const [first, ...others] = pictures.filter(([address]) => address);
    pane.querySelector(".note").textContent = first ? first[1] : "This picture is not available, so only its boxes are drawn.";
    if (!first) return element.remove();
    element.onerror = () => element.isConnected && showFirstThatLoads(pane, element, others);
    element.setAttribute("href", first[0]);
  }

  function drawNames(svg, detections, objects, size) {
    const taken = [];
    for (const box of [...objects, ...detections]) {
      const text = className(box.label) + (objects.includes(box) ? "" : ` ${box.score.toFixed(2)}`);
      const [x, y, width] = [Math.max(box.x, 0), Math.max(box.y - size / 4, size), 0.6 * size * text.length];
      if (taken.some((name) => x < name.x + name.width && name.x < x + width && Math.abs(y - name.y) < size)) continue;
      taken.push({ x, y, width });
      add(svg, "text", { x, y, fill: STYLES[box.kind][0], "font-size": size, "stroke-width": size / 4 }, text);
    }
  }

  function drawLegend(legend, boxes) {
    legend.replaceChildren();
    for (const kind of Object.keys(STYLES).filter((kind) => count(boxes, kind))) {
      const item = add(legend, "span");
      add(add(item, "svg", { viewBox: "0 0 28 8" }), "path", { d: "M2 4H26", ...stroke(kind) });
      item.append(`${kind} (${count(boxes, kind)})`);
    }
  }

  function stroke(kind) {
    const [colour, dashes] = STYLES[kind];
    return { stroke: colour, "stroke-dasharray": dashes.map((length) => 2 * length).join(" ") };
  }

  function frame(svg) {
    const [, width, height] = data.images[state.image];
    const share = 1 / Number(byId("zoom").value);
    state.centre = state.centre.map((value) => Math.min(Math.max(value, share / 2), 1 - share / 2));
    const [left, top] = state.centre.map((value) => value - share / 2);
    svg.setAttribute("viewBox", [left * width, top * height, share * width, share * height].join(" "));
    svg.classList.toggle("zoomed", share < 1);
  }

  function drag(event) {
    if (!event.buttons) return;
    const [zoom, svg] = [Number(byId("zoom").value), event.currentTarget];
    const moved = [event.movementX / svg.clientWidth, event.movementY / svg.clientHeight];
    state.centre = state.centre.map((value, axis) => value - moved[axis] / zoom);
    document.querySelectorAll("#panes figure > svg").forEach(frame);
  }

  state.clean = await entriesOf(data.rows[0]);
  const labels = new Set([...data.labels, ...state.clean.flatMap((entry) => entry.found.map((box) => box.label))]);
  const offer = (id, options) => options.forEach(([value, text]) => add(byId(id), "option", { value }, text));
  offer("row", data.rows.map((row, index) => [index, row.title]));
  offer("class", [["", "all"], ...[...labels].map((label) => [label, className(label)]).sort((a, b) => a[1].localeCompare(b[1]))]);
  offer("error", [["", "any"], ...data.errorTypes.map((type) => [type, type])]);
  byId("row").value = Math.min(1, data.rows.length - 1);
  byId("score").value = data.threshold;
  byId("row").onchange = chooseRow;
  byId("more").onclick = () => listUpTo(state.shown + ROWS_AT_A_TIME);
  window.addEventListener("beforeprint", () => listUpTo(state.listed.length));
  for (const id of ["class", "error", "order"]) byId(id).onchange = chooseFilter;
  for (const id of ["score", "zoom", "truth", "names", "change", "large"]) byId(id).oninput = draw;
  for (const svg of document.querySelectorAll("#panes figure > svg")) svg.onpointermove = drag;
  byId("browser").hidden = false;
  await chooseRow();
})();
