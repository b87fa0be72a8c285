// The dialog that downloads a report with a title, a client, an author, a date and a logo.

import { createField, createInput, openDialog } from "../forms.js";
import { downloadFile } from "../transfers.js";

/** @param {Api.Job} job @param {Query} query selects the confidence and the image */
export function openReportDialog(job, query) {
  /** @param {FormValues} values */
  const downloadReport = ({ logo, ...details }) =>
    downloadFile(`jobs/${job.id}/report`, { ...query, ...details }, "POST", logo);
  const createText = (/** @type {string} */ name, placeholder = "") =>
    createInput(name, { maxlength: 200, placeholder });
  const logoInput = createInput("logo", { type: "file", accept: ".png,.jpg,.jpeg,.webp,.gif,.svg" });
  openDialog(
    "Report",
    "Download the report",
    downloadReport,
    createField("Title", createText("title", `Tree survey: ${job.name}`), "Every field is optional."),
    createField("Client", createText("client")),
    createField("Author", createText("author")),
    createField("Survey date", createInput("survey_date", { type: "date" }), "The day of the flight."),
    createField("Logo", logoInput, "The report opens in a browser, where you can print it to PDF."),
  );
}
