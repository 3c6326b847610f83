// The parts that views are made of. Every string reaches the page as a text node.

const svgTags = new Set(['svg', 'path', 'rect', 'title']);

// Controls and direction marks could hide or reorder a name, so they are spelled out.
const visible = text => text.replace(/(?![\n\t])[\p{Cc}\p{Bidi_Control}]/gu,
  c => `\\u${c.charCodeAt(0).toString(16).padStart(4, '0')}`);

// h builds an element from "tag.class.class", attributes if any, and children.
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split('.');
  const element = svgTags.has(tag) ? document.createElementNS('http://www.w3.org/2000/svg', tag) : document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(children[0]?.constructor === Object ? children.shift() : {})) {
    if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) {
    if (child || child === 0) element.append(child instanceof Node ? child : visible(String(child)));
  }
  return element;
}

// patch makes the children of old like those of fresh. What is unchanged stays in place, and so
// keeps its focus, selection and scroll position.
export function patch(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((want, i) => {
    const have = old.childNodes[i];
    if (!have) old.append(want);
    else if (have.isEqualNode(want)) return;
    else if (have.nodeName !== want.nodeName || !want.attributes) have.replaceWith(want);
    else {
      for (const name of have.getAttributeNames()) if (!want.hasAttribute(name)) have.removeAttribute(name);
      for (const { name, value } of want.attributes) have.setAttribute(name, value);
      const value = want.value;
      patch(have, want);
      if (have.matches('input, select') && have !== document.activeElement) have.value = value;
    }
  });
}

export const count = n => Math.round(n).toLocaleString('en-US');
export const rate = n => `${n > 0 && n < 10 ? n.toFixed(1) : count(n)}/s`;
export const percent = share => `${Math.round(share * 100)}%`;

export function bytes(n) {
  const power = Math.min(Math.floor(Math.log2(Math.max(n, 1)) / 10), 4);
  return `${(n / 1024 ** power).toFixed(power ? 1 : 0)} ${['B', 'KiB', 'MiB', 'GiB', 'TiB'][power]}`;
}

export function ago(time) {
  const seconds = Math.max(0, (Date.now() - new Date(time)) / 1000);
  const [size, unit] = [[86400, 'd'], [3600, 'h'], [60, 'min']].find(([size]) => seconds >= 2 * size) ?? [1, 's'];
  return h('time', { title: new Date(time).toISOString() }, `${Math.floor(seconds / size)} ${unit} ago`);
}

export const address = (view, params) => `#/${view}?${new URLSearchParams(Object.entries(params).filter(([, value]) => value))}`;
export const link = (view, params, ...text) => h('a', { href: address(view, params) }, ...text);
export const dim = (...text) => h('span.dim', ...text);
export const badge = (tone, text) => h(`span.badge.${tone}`, text);
export const notice = (tone, ...text) => h(`p.notice.${tone}`, ...text);
export const key = (color, ...text) => h('span.key', h(`span.dot.${color}`), ...text);
export const facts = pairs => h('dl.facts', Object.entries(pairs).map(([name, value]) => h('div', h('dt', name), h('dd', value))));
export const search = (name, label, params) => h('input', { type: 'search', name, placeholder: label, 'aria-label': label, value: params[name] ?? '' });

export const gauge = share => [
  h(`svg.gauge.${share > 0.85 ? 'bad' : 'c0'}`, h('rect', { width: percent(Math.min(share, 1)), height: '100%' })), percent(share)];

// table takes its columns as {heading: row => cell}. A heading may end in .number, or .text to wrap.
export function table(rows, empty, columns) {
  if (!rows.length) return notice('dim', empty);
  const list = Object.entries(columns).map(([heading, cell]) => [heading.split('.'), cell]);
  return h('div.card.scroll', h('table',
    h('thead', h('tr', list.map(([[heading, kind = '']]) => h(`th.${kind}`, heading)))),
    h('tbody', rows.map(row => h('tr', list.map(([[, kind = ''], cell]) => h(`td.${kind}`, cell(row))))))));
}

export const pageSize = 50;

// pager links to the pages around the one that starts at params[name].
export function pager(view, params, total, name = 'offset') {
  const from = Number(params[name]) || 0;
  const step = (text, to, possible) => possible ? link(view, { ...params, [name]: to }, text) : dim(text);
  return (total > pageSize || from > 0) && h('p.row',
    step('← Previous', Math.max(Math.min(from, total) - pageSize, 0), from > 0),
    from < total && `${count(from + 1)}–${count(Math.min(from + pageSize, total))} of ${count(total)}`,
    step('Next →', from + pageSize, from + pageSize < total));
}

// paged is a table of one page of rows that are all at hand.
export function paged(view, params, name, rows, empty, columns) {
  const from = Number(params[name]) || 0;
  return [table(rows.slice(from, from + pageSize), empty, columns), pager(view, params, rows.length, name)];
}

// The charts show what this tab has seen, for at most chartSpan milliseconds.
const chartSpan = 300_000, longestGap = 10_000;
const samples = new Map();

function record(id, value) {
  const now = Date.now();
  const points = [...samples.get(id) ?? [], [now, value]].filter(([time]) => now - time <= chartSpan);
  samples.delete(id); // the map stays in the order of use, and the oldest series go
  samples.set(id, points);
  if (samples.size > 1000) samples.delete(samples.keys().next().value);
  return points;
}

// plot draws series given as [name, style, value now].
function plot(kind, id, series, leastSpan) {
  const lines = series.map(([name, , value]) => record(`${id}\n${name}`, value));
  const now = Date.now(), span = Math.max(leastSpan, ...lines.map(points => now - points[0][0]));
  const highest = Math.max(1, ...lines.flat().map(([, value]) => value)), step = 10 ** Math.floor(Math.log10(highest));
  const top = Math.ceil(highest / step) * step;
  // A line breaks where nothing was seen, and a point on its own shows as a dot.
  const draw = ([time, value], i, points) => (i > 0 && time - points[i - 1][0] < longestGap ? 'L' : 'M') +
    `${(100 - (now - time) / span * 100).toFixed(2)},${(100 - value / top * 100).toFixed(2)}h0`;
  const svg = h(`svg.${kind}`, { viewBox: '0 0 100 100', preserveAspectRatio: 'none' },
    lines.map((points, i) => h(`path.${series[i][1]}`, { d: points.map(draw).join('') })));
  return { svg, top, span };
}

export const spark = (id, series) => plot('spark', id, series, 1).svg;

export function chart(id, title, format, series) {
  const { svg, top, span } = plot('plot', `${id}\n${title}`, series, 10_000);
  return h('figure.card',
    h('figcaption', h('b', title), dim(`0 to ${format(top)}, last ${Math.round(span / 1000)} s`)),
    svg, h('div.legend', series.map(([name, color, value]) => key(color, `${name} ${format(value)}`))));
}

// payload shows the start of a message: as text if it is UTF-8 without controls, else as a hex dump.
export function payload(base64) {
  const raw = atob(base64 ?? ''), data = Uint8Array.from(raw.slice(0, 4096), c => c.charCodeAt(0));
  const show = (kind, text, shown) => [h('pre', text), dim(`${bytes(raw.length)}${kind}`, raw.length > shown && `; the first ${bytes(shown)} shown`)];
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(data, { stream: raw.length > data.length });
    if (!/(?![\t\r\n])\p{Cc}/u.test(text)) return show('', text.replaceAll('\r\n', '\n'), data.length);
  } catch { /* not UTF-8 */ }
  const lines = [];
  for (let at = 0; at < Math.min(data.length, 128); at += 16) {
    const line = [...data.subarray(at, at + 16)];
    lines.push(line.map(b => b.toString(16).padStart(2, '0')).join(' ').padEnd(49) +
      line.map(b => b >= 32 && b < 127 ? String.fromCharCode(b) : '.').join(''));
  }
  return show(', binary', lines.join('\n'), 128);
}
