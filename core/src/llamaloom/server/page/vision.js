// Knows which models see images, and says so on the attach button.

import * as api from "./api.js";
import { byId } from "./dom.js";

const picker = byId("model");
const known = new Map();

/** For the chosen model. Undefined until it has been loaded. */
export const sees = () => known.get(picker.value);

function drawButton() {
  byId("attach").title = sees() ? "Attach images, text or PDFs" : "Attach text or PDFs";
}

export async function learnVision({ load = false } = {}) {
  const model = picker.value;
  drawButton();
  const props = await api.props(model, { load }).catch((error) => {
    // Otherwise the next chat request reports what is wrong.
    if (load) throw error;
  });
  if (props) known.set(model, Boolean(props.modalities?.vision));
  drawButton();
}
