const links = [...document.querySelectorAll("nav a")];
const current = () => links.find((link) => link.hash === location.hash) ?? links[0];

function scrollToChange(part) {
  for (const canvas of part.querySelectorAll(".pair:not([hidden]) .canvas")) {
    canvas.style.maxHeight = `max(420px, 100vh - ${canvas.getBoundingClientRect().top + 26}px)`;
    const tops = [...canvas.querySelectorAll(".added, .removed")].map((box) => box.getBoundingClientRect().top);
    if (tops.length) canvas.scrollTop += Math.min(...tops) - canvas.getBoundingClientRect().top - 90;
  }
}

function show() {
  for (const link of links) {
    const section = document.getElementById(decodeURIComponent(link.hash.slice(1)));
    link.ariaCurrent = link === current() ? "page" : null;
    section.hidden = link !== current();
  }
  current().scrollIntoView({ block: "nearest" });
  document.querySelector("main").scrollTop = 0;
  scrollToChange(document.querySelector("section:not([hidden])"));
}

for (const comparison of document.querySelectorAll(".comparison")) {
  const buttons = [...comparison.querySelectorAll("button")];
  const pairs = comparison.querySelectorAll(".pair");
  for (const pressed of buttons) {
    pressed.onclick = () => {
      buttons.forEach((button, index) => {
        button.ariaPressed = button === pressed;
        pairs[index].hidden = button !== pressed;
      });
      scrollToChange(comparison);
    };
  }
}

addEventListener("keydown", (event) => {
  const step = { ArrowRight: 1, ArrowLeft: -1 }[event.key];
  if (step && !event.altKey && !event.metaKey) links[links.indexOf(current()) + step]?.click();
});
addEventListener("hashchange", show);
show();
