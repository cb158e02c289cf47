// It uses the page as a reader would, and leaves what it saw in the page.
(async () => {
  const all = (selector) => [...document.querySelectorAll(selector)].filter((e) => e.checkVisibility());
  const visible = (selector) => all(`section:not([hidden]) ${selector}`);
  const texts = (selector) => visible(selector).map((e) => e.textContent.trim());
  const boxes = (mark) => texts(`.pair:not([hidden]) g.${mark} text:not(.detail)`);
  const settle = () => new Promise((done) => setTimeout(done, 20));
  const seen = { first: all("section").map((e) => e.id), pages: {}, clipped: [], overlapping: [] };
  for (const link of all("nav a")) {
    link.click();
    await settle();
    seen.pages[link.hash.slice(1)] = {
      text: all("section").map((e) => e.innerText).join(), added: boxes("added"), removed: boxes("removed"),
    };
    const groups = visible(".pair:not([hidden]) g");
    const frames = groups.map((g) => g.querySelector("rect").getBoundingClientRect());
    frames.forEach((a, i) => {
      if (groups[i].getBoundingClientRect().width > a.width + 1) seen.clipped.push(groups[i].textContent);
      if (frames.slice(0, i).some((b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom))
        seen.overlapping.push(link.hash);
    });
  }
  location.hash = "pass-fold_norm";
  await settle();
  visible("button").at(-1).click();
  seen.outside = boxes("added");
  dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowLeft" }));
  await settle();
  seen.previous = all("section")[0].id;
  seen.hacked = "hacked" in window || document.images.length > 0;
  seen.title = document.title;
  document.body.innerText = "SEEN" + JSON.stringify(seen) + "SEEN";
})();
