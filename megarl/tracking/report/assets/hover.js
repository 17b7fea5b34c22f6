// Shows the values at the step nearest to the pointer. The rest of the page needs no script.
const tip = Object.assign(document.createElement("div"), { className: "tip" });
const bold = (textContent) => Object.assign(document.createElement("b"), { textContent });

for (const plot of document.querySelectorAll(".plot")) {
  let spans;
  plot.onpointermove = plot.onpointerdown = (event) => {
    spans ??= JSON.parse(plot.dataset.hover);
    const box = plot.getBoundingClientRect();
    const distance = ([place]) => Math.abs(box.left + (place * box.width) / 100 - event.clientX);
    const [place, name, ...readings] = spans.reduce((a, b) => (distance(a) <= distance(b) ? a : b));
    const rows = [...plot.parentNode.querySelectorAll(".legend li")].map((item, index) => {
      const row = item.cloneNode(true);
      row.append(bold(readings[index]));
      return row;
    });
    tip.replaceChildren(name, ...rows);
    plot.append(tip);
    for (const end of ["x1", "x2"]) plot.querySelector(".cursor").setAttribute(end, `${place}%`);
    const x = (place * box.width) / 100;
    const left = place < 50 ? x + 10 : x - 10 - tip.offsetWidth;
    tip.style.left = `${Math.max(-48, Math.min(left, box.width - tip.offsetWidth))}px`;
  };
  // A finger leaves as soon as it is lifted.
  plot.onpointerleave = (event) => event.pointerType === "touch" || tip.remove();
}
