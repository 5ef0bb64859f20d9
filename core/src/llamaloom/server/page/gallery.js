// A row of thumbnails, each of which opens at full size.

import { button, byId, element } from "./dom.js";

const viewer = byId("viewer");
// The transcript is redrawn often, and a new element would decode its image again.
const thumbnails = new WeakMap();

viewer.onclick = ({ target }) => target === viewer && viewer.close();

function picture({ name, width, height, url }) {
  const node = element("img", { alt: name, width, height, draggable: false });
  // So that it has its size before it is decoded, when the transcript scrolls to its end.
  node.style.setProperty("--ratio", width / height);
  if (url) node.src = url;
  return node;
}

function view(image) {
  byId("viewer-title").textContent = image.name;
  byId("viewed").replaceChildren(picture(image));
  viewer.showModal();
}

/** With `remove`, each has a button that calls it. Null if there are no images. */
export function gallery(images, remove) {
  if (!images?.length) return null;
  const item = (image) => {
    if (!thumbnails.get(image)?.src) thumbnails.set(image, picture(image));
    const open = button(thumbnails.get(image), () => view(image), "thumbnail");
    Object.assign(open, { title: image.name, ariaLabel: `View ${image.name}` });
    return element("li", {}, [open, remove && removeButton(image, remove)]);
  };
  const className = remove ? "gallery small" : "gallery";
  return element("ul", { className, ariaLabel: "Images" }, images.map(item));
}

export function removeButton(attachment, remove) {
  const node = button("×", () => remove(attachment), "remove");
  node.ariaLabel = `Remove ${attachment.name}`;
  return node;
}
