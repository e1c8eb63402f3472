for (const listing of document.querySelectorAll(".listing")) {
  const body = listing.querySelector("tbody");
  const rows = [...body.rows];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  const filter = listing.querySelector("input");
  const show = () => {
    const words = filter.value.toLowerCase().split(/\s+/);
    rows.forEach((row, i) => (row.hidden = !words.every((word) => texts[i].includes(word))));
    listing.querySelector("output").textContent = `${rows.filter((row) => !row.hidden).length} of ${rows.length}`;
  };
  filter.addEventListener("input", show);
  show();

  const headings = [...listing.querySelectorAll("th")];
  const collator = new Intl.Collator("en", { numeric: true });
  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => {
      const numeric = heading.classList.contains("number");
      // Of times and errors, the largest matter most.
      const first = numeric ? "descending" : "ascending";
      const other = numeric ? "ascending" : "descending";
      const order = heading.getAttribute("aria-sort") === first ? other : first;
      headings.forEach((each) => each.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", order);
      const key = (row) => {
        const cell = row.cells[column];
        return numeric ? Number(cell.dataset.value.replace("inf", "Infinity")) : cell.textContent;
      };
      const compare = numeric ? (a, b) => (a > b) - (a < b) : collator.compare;
      const sign = order === "ascending" ? 1 : -1;
      const keyed = rows.map((row) => [key(row), row]).sort((a, b) => sign * compare(a[0], b[0]));
      body.replaceChildren(...keyed.map((pair) => pair[1]));
    }),
  );
}
