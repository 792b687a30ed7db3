// Changes the page without disturbing whoever uses it.

const drawn = new Map();

export const $ = (id) => document.getElementById(id);

// Redraws only if the data has changed. Focus returns to the element with the same `data-key`.
export function show(id, data, make) {
  const key = JSON.stringify(data);
  if (drawn.get(id) === key) return;
  const focused = $(id).contains(document.activeElement) && document.activeElement.dataset.key;
  const wanted = new DocumentFragment();
  wanted.append(...[make()].flat());
  patch($(id), wanted);
  drawn.set(id, key);
  if (focused) $(id).querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus({ preventScroll: true });
}

// Gives `parent` the content of `wanted`. An element whose place, tag and key are the same stays and is updated:
// a browser drops a click whose element is replaced between the press and the release.
function patch(parent, wanted) {
  const nodes = [...wanted.childNodes];
  while (parent.childNodes.length > nodes.length) parent.lastChild.remove();
  nodes.forEach((node, place) => {
    const old = parent.childNodes[place];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName || old.dataset?.key !== node.dataset?.key) old.replaceWith(node);
    else if (old instanceof Element) update(old, node);
    else if (old.data !== node.data) old.data = node.data;
  });
}

function update(old, node) {
  for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of node.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  old.onclick = node.onclick; // it holds the data that it was drawn from
  patch(old, node);
}

// Runs `work` for one event at a time, and shows its failure in the element `messageId`.
export function handle(element, type, messageId, work) {
  element[`on${type}`] = async (event) => {
    const target = event.currentTarget; // `update` may have moved the handler to an older element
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
  };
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
