// Lets the live page outlast its server, which ends with the program that trains.
//
// A service worker serves the empty page, and the tab's session storage holds the sections, so
// the browser keeps none of the user's data once the tab is closed.

// The worker answers for this path alone. Another program may have the port next, and its own
// pages must not turn into ours.
const OWN_PATH = "/gradloom";

export function surviveReloads(currentSections) {
  addEventListener("pagehide", () => {
    try {
      sessionStorage.setItem(OWN_PATH, JSON.stringify(currentSections()));
    } catch {
      // Storage is full or forbidden. The run's file still has the page.
    }
  });
  // Private windows may have no workers, and behind a proxy the path may not be ours to take.
  if (location.pathname !== "/" && location.pathname !== OWN_PATH) return;
  navigator.serviceWorker?.register("worker.js", { scope: OWN_PATH }).then(
    () => history.replaceState(null, "", OWN_PATH),
    () => {},
  );
}

export function sectionsBeforeReload() {
  try {
    return JSON.parse(sessionStorage.getItem(OWN_PATH)) ?? {};
  } catch {
    return {};
  }
}
