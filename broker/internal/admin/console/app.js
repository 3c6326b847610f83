// Shows the view that the address names, keeps it fresh, and asks for a token when one is needed.
import { address, h, notice, patch } from './ui.js';
import { views } from './views.js';

const refreshMillis = 2000;
// The node gives up first, so that its answer names the cause.
const nodeTimeoutSeconds = 8;
const [main, trouble, login, forget] = ['main', '#trouble', '#login', '#forget'].map(s => document.querySelector(s));
let timer, visit;

function route() {
  const [, name, query] = location.hash.match(/^#\/(\w+)\??(.*)/s) ?? [];
  return { name: name ?? 'nodes', params: Object.fromEntries(new URLSearchParams(query)) };
}

async function get(signal, path, params = {}) {
  const token = sessionStorage.getItem('token');
  const response = await fetch(`${path}?${new URLSearchParams({ ...params, timeout: nodeTimeoutSeconds })}`, {
    headers: token ? { Authorization: `Bearer ${token}` } : {},
    cache: 'no-store',
    signal: AbortSignal.any([signal, AbortSignal.timeout((nodeTimeoutSeconds + 4) * 1000)]),
  }).catch(() => { throw new Error(`The node at ${location.host} doesn't answer. Any other node serves this console too`); });
  if (response.ok) return response.json();
  const { reason } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(reason ?? `${response.status} ${response.statusText}`), { status: response.status });
}

async function refresh() {
  clearTimeout(timer);
  visit?.abort();
  const { signal } = visit = new AbortController(), { name, params } = route();
  const view = Object.hasOwn(views, name) ? views[name] : () => notice('bad', 'The console has no such page.');
  let content, error;
  try {
    content = h('main', await view((...request) => get(signal, ...request), params));
  } catch (caught) {
    error = caught;
  }
  if (signal.aborted) return;
  const denied = error?.status === 401 || error?.status === 403;
  // After a refusal nothing stays on show, and after any other failure nothing of another view.
  if (content || denied || main.dataset.view !== name) patch(main, content ?? h('main'));
  if (content) main.dataset.view = name;
  main.classList.toggle('stale', !content);
  patch(trouble, h('p', error?.message, error && !denied && '. Trying again.'));
  trouble.hidden = !error;
  login.hidden = !denied;
  forget.hidden = !sessionStorage.getItem('token');
  if (denied) login.token.focus();
  // Messages are read once, since they don't change and may be large.
  else if (error || name !== 'messages') timer = setTimeout(() => document.hidden || refresh(), refreshMillis);
}

function navigate() {
  const { name, params } = route();
  const section = name === 'nodes' || name === 'bundles' ? name : 'topics';
  for (const a of document.querySelectorAll('nav a')) a.ariaCurrent = a.hash === `#/${section}` ? 'page' : null;
  document.title = `${params.topic ?? section} · Weir`;
  refresh();
}

// A form holds parameters of its view, and applies them as they are typed.
main.addEventListener('input', ({ target }) => {
  const { name, params } = route();
  history.replaceState(null, '', address(name, { ...params, offset: 0, [target.name]: target.value }));
  clearTimeout(timer);
  visit.abort();
  timer = setTimeout(refresh, 200);
});
main.addEventListener('submit', event => event.preventDefault());

login.addEventListener('submit', event => {
  event.preventDefault();
  sessionStorage.setItem('token', login.token.value.trim());
  login.reset();
  refresh();
});
forget.addEventListener('click', () => {
  sessionStorage.removeItem('token');
  refresh();
});
document.addEventListener('visibilitychange', () => document.hidden || !login.hidden || refresh());
addEventListener('hashchange', () => {
  main.dataset.view = '';
  scrollTo(0, 0);
  navigate();
});
navigate();
