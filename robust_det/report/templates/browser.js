// The image browser. browser.py describes its data. Users' text only ever enters as textContent.
(async () => {
  const byId = (id) => document.getElementById(id);
  const data = JSON.parse(byId("browser-data").textContent);
  const ROWS_AT_A_TIME = 100;
  const LOSSES = ["vanished", "mislocalised", "mislabelled"];
  const STYLES = { ...data.styles, "under the threshold": ["#999999", [1, 3]], "ground truth": ["#00ff66", [8, 3]] };
  const state = { listed: [], shown: 0, image: null, centre: [0.5, 0.5], clean: null, attacked: null, row: null };

  const className = (label) => data.classes[label] ?? String(label);
  const count = (boxes, ...kinds) => boxes.filter((box) => kinds.includes(box.kind)).length;
  const counted = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;

  function add(parent, tag, attributes = {}, text = "") {
    const isDrawn = tag === "svg" || parent instanceof SVGElement;
    const child = isDrawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
    for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
    child.textContent = text;
    return parent.appendChild(child);
  }

  function readBox([x, y, width, height, score, label, kind, error]) {
    return { x, y, width, height, score: score / 1000, label, kind: data.kinds[kind], error: data.errorTypes[error] };
  }

  async function entriesOf(row) {
    const bytes = Uint8Array.from(atob(row.entries), (char) => char.charCodeAt(0));
    const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
    return (await new Response(unpacked).json()).map((entry, image) => {
      const [objects, found, weak] = [entry.objects, entry.found, entry.weak].map((boxes) => boxes.map(readBox));
      entry.paths.forEach((path, index) => (found[index].path = path));
      const totals = { lost: count(objects, ...LOSSES), fabricated: count(found, "fabricated") };
      return { ...entry, ...totals, image, objects, found, weak, atStake: totals.lost + count(objects, "kept") };
    });
  }

  async function chooseRow() {
    const row = data.rows[byId("row").value];
    const entries = await entriesOf(row);
    if (row !== data.rows[byId("row").value]) return; // another was chosen meanwhile
    Object.assign(state, { row, attacked: entries });
    list();
  }

  function list() {
    const [label, error] = [byId("class").value, byId("error").value];
    const fits = (box) => (label === "" || box.label === Number(label)) && (error === "" || box.error === error);
    const fall = (entry) => state.clean[entry.image].score - entry.score;
    const orders = {
      lost: (a, b) => b.lost - a.lost || fall(b) - fall(a),
      fabricated: (a, b) => b.fabricated - a.fabricated,
      name: (a, b) => data.images[a.image][0].localeCompare(data.images[b.image][0], "en", { numeric: true }),
    };
    const isListed = (entry) => label + error === "" || entry.objects.some(fits) || entry.found.some(fits);
    state.listed = state.attacked.filter(isListed).sort(orders[byId("order").value]);
    state.shown = 0;
    byId("count").textContent = `${state.listed.length} of ${counted(data.images.length, "image")}. Choose one to open it.`;
    byId("list").querySelector("tbody").replaceChildren();
    byId("list").scrollTop = 0;
    listMore();
    byId("viewer").hidden = !state.listed.length;
    if (state.listed.length) open(state.listed[0].image);
  }

  function listMore() {
    for (const entry of state.listed.slice(state.shown, (state.shown += ROWS_AT_A_TIME))) {
      const line = add(byId("list").querySelector("tbody"), "tr", { "data-image": entry.image });
      add(add(line, "td"), "button", { type: "button" }, data.images[entry.image][0]);
      add(line, "td", { class: "number" }, `${entry.lost} of ${entry.atStake}`);
      add(line, "td", { class: "number" }, entry.fabricated);
      const errors = [...entry.objects, ...entry.found].map((box) => box.error);
      const present = data.errorTypes.filter((type) => errors.includes(type));
      const text = present.map((type) => `${type} ${errors.filter((each) => each === type).length}`).join(", ");
      add(line, "td", {}, entry.failed ? "FAILED" : text);
      line.onclick = () => open(entry.image);
    }
    byId("more").hidden = state.shown >= state.listed.length;
  }

  function open(image) {
    Object.assign(state, { image, centre: [0.5, 0.5] });
    for (const line of byId("list").querySelectorAll("tbody tr")) {
      line.classList.toggle("chosen", Number(line.dataset.image) === image);
    }
    byId("caption").textContent = describe(state.attacked[image]);
    draw();
  }

  function describe(entry) {
    const name = data.images[entry.image][0];
    if (entry.failed) return `${name} failed, and counts as an image without detections.`;
    if (state.row === data.rows[0]) return `${name}: ${entry.atStake} of ${counted(entry.objects.length, "object")} found.`;
    const losses = LOSSES.filter((kind) => count(entry.objects, kind)).map((kind) => `${count(entry.objects, kind)} ${kind}`);
    const which = state.row.moved ? "still in the frame" : "found on the clean image";
    const lost = `lost ${entry.lost} of the ${counted(entry.atStake, "object")} ${which}`;
    return `Under ${state.row.title}, ${name} ${lost}${losses.length ? ` (${losses.join(", ")})` : ""}.`;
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

    // The slider has two decimals, and at the run's threshold it shows exactly the boxes that count.
    const least = Number(byId("score").value);
    const isAtThreshold = Math.abs(least - data.threshold) < 0.005;
    const weak = entry.weak.map((box) => ({ ...box, kind: "under the threshold" }));
    const detections = isAtThreshold ? entry.found : [...weak, ...entry.found].filter((box) => box.score >= least);
    const truth = byId("truth").checked ? entry.objects.map((box) => ({ ...box, kind: "ground truth" })) : [];
    const objects = [...truth, ...entry.objects.filter((box) => box.kind === "vanished")];
    const boxes = [...objects, ...detections];
    for (const { x, y, width, height, kind, path } of boxes) {
      if (path) add(svg, "path", { d: path, fill: "none", stroke: STYLES[kind][0], "vector-effect": "non-scaling-stroke" });
      add(svg, "rect", { x, y, width, height, class: "shadow" });
      add(svg, "rect", { x, y, width, height, ...stroke(kind) });
    }
    const pixel = width / Number(byId("zoom").value) / (svg.clientWidth || width);
    if (byId("names").checked) drawNames(svg, [...detections].sort((a, b) => b.score - a.score), objects, 12 * pixel);
    drawLegend(pane.querySelector(".legend"), boxes);
    frame(svg);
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
      if (taken.some((each) => x < each.x + each.width && each.x < x + width && Math.abs(y - each.y) < size)) continue;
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
  const labels = new Set(state.clean.flatMap((entry) => [...entry.objects, ...entry.found].map((box) => box.label)));
  const offer = (id, options) => options.forEach(([value, text]) => add(byId(id), "option", { value }, text));
  offer("row", data.rows.map((row, index) => [index, row.title]));
  offer("class", [["", "all"], ...[...labels].map((label) => [label, className(label)]).sort((a, b) => a[1].localeCompare(b[1]))]);
  offer("error", [["", "any"], ...data.errorTypes.map((type) => [type, type])]);
  byId("row").value = Math.min(1, data.rows.length - 1);
  byId("score").value = data.threshold;
  byId("row").onchange = chooseRow;
  byId("more").onclick = listMore;
  for (const id of ["class", "error", "order"]) byId(id).onchange = list;
  for (const id of ["score", "zoom", "truth", "names", "change", "large"]) byId(id).oninput = draw;
  for (const svg of document.querySelectorAll("#panes figure > svg")) svg.onpointermove = drag;
  byId("browser").hidden = false;
  await chooseRow();
})();
