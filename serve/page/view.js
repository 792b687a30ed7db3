// Changes the page without disturbing whoever uses it.

const drawn = new Map();

export const $ = (id) => document.getElementById(id);

// Redraws only if the data has changed. Focus returns to the element with the same `data-key`.
export function show(id, data, make) {
  const key = JSON.stringify(data);
  if (drawn.get(id) === key) return;
  const focused = $(id).contains(document.activeElement) && document.activeElement.dataset.key;
  $(id).replaceChildren(...[make()].flat());
  drawn.set(id, key);
  if (focused) $(id).querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

// Runs `work` for one event at a time, and shows its failure in the element `messageId`.
export function handle(target, type, messageId, work) {
  target.addEventListener(type, async (event) => {
    event.preventDefault();
    if (target.ariaBusy === "true" || target.ariaDisabled === "true") return;
    target.ariaBusy = "true";
    $(messageId).textContent = "";
    try {
      await work(event);
    } catch (error) {
      $(messageId).textContent = error.message;
      $(messageId).scrollIntoView({ block: "nearest" });
    } finally {
      target.ariaBusy = "false";
      dispatchEvent(new Event("changed"));
    }
  });
}

export function agreed(question, action) {
  $("question-text").textContent = question;
  $("agree").textContent = `Yes, ${action.toLowerCase()}`;
  $("question").returnValue = "no";
  $("question").showModal();
  return new Promise((resolve) => ($("question").onclose = () => resolve($("question").returnValue === "yes")));
}

// The second click of a double click must not land on the dialog that the first has opened.
$("question").addEventListener("click", (event) => event.detail > 1 && event.preventDefault());
