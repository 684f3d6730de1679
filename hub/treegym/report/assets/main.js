// Draws the page and, when `treegym view` serves it, draws it again whenever the run has news.

const POLL_MS = 2000;
const main = document.querySelector("main");
const PAGES = {
  profile: profilePage,
  training: trainingPage,
  starting: ({ directory }) => [masthead("profile", directory, ["No episode has finished yet"])],
};
let data = JSON.parse(document.getElementById("data").textContent);

function redraw() {
  const position = scrollY;
  main.replaceChildren();
  fill(main, {}, [PAGES[data.kind](data, redraw)]);
  scrollTo(scrollX, position);
  tip.hidden = true;
}

async function follow() {
  const busy = document.activeElement.matches("input, select") || !getSelection().isCollapsed;
  if (!document.hidden && !busy) {
    let news = null;
    try {
      news = await (await fetch(`data.json?${data.stamp}`)).json();
      main.querySelector("#offline")?.remove();
    } catch {
      if (!main.querySelector("#offline")) {
        main.querySelector(".brand").append(h("span", { id: "offline", class: "chip bad" }, "No answer from treegym view"));
      }
    }
    if (news) {
      data = news;
      redraw();
    }
  }
  setTimeout(follow, POLL_MS);
}

redraw();
if (data.stamp && location.protocol === "http:") setTimeout(follow, POLL_MS);
