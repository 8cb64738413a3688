// The reader's place: how far the page is scrolled, and which control has the focus. A view is drawn afresh for every
// change and loads in parts, so both are noted first and put back as the parts arrive.

const CONTROLS = "a, button, input, select, [tabindex]";
const main = document.querySelector("main");
let isReturning = false;
let focused; // the last control of the view that had the focus, which a dialog may have now

const nameOf = (control) => control.ariaLabel ?? (control.name || control.textContent);
const controlsNamed = (name) => [...main.querySelectorAll(CONTROLS)].filter((one) => nameOf(one) === name);

export const presentPlace = () => ({ top: scrollY, height: main.offsetHeight, focused });

/** Call this before the view is drawn. With no place, the view begins at its top. */
export function returnTo(place) {
  [isReturning, focused] = [Boolean(place), place?.focused];
  main.style.minHeight = place ? `${place.height}px` : "";
  scrollTo(0, place?.top ?? 0);
}

function refocus() {
  const isFree = [main, document.body].includes(document.activeElement);
  if (isFree && focused) controlsNamed(focused.name)[focused.index]?.focus({ preventScroll: true });
}

export function settle() {
  if (!isReturning) return;
  refocus();
  if (main.querySelector(".loading")) return;
  main.style.minHeight = "";
  isReturning = false;
}

history.scrollRestoration = "manual";
document.documentElement.style.overflowAnchor = "none";
addEventListener("part-drawn", settle);
addEventListener("close", refocus, { capture: true });
main.addEventListener("focusin", ({ target }) => {
  if (target !== main) focused = { name: nameOf(target), index: controlsNamed(nameOf(target)).indexOf(target) };
});
