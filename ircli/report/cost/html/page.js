// Every menu chooses the same thing: the class of ranks whose panels are shown.
const menus = document.querySelectorAll("select");
for (const menu of menus) {
  menu.addEventListener("change", () => {
    for (const other of menus) other.value = menu.value;
    for (const panel of document.querySelectorAll("[data-panel]")) panel.hidden = panel.dataset.panel !== menu.value;
  });
}
