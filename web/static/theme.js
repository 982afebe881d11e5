// No module, so that it runs before the first paint.
try {
  if (localStorage.theme) document.documentElement.dataset.theme = localStorage.theme;
} catch {
  // Storage is blocked, and the system's theme stays.
}
