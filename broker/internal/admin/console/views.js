// Each view is given get, which calls the admin API, and the parameters of its address.
import {
  address, ago, badge, bytes, chart, count, dim, facts, gauge, h, key, link, notice, pageSize, paged, pager, payload,
  percent, rate, search, spark, table,
} from './ui.js';

const byteRate = n => `${bytes(n)}/s`;
const inOut = (inward, outward) => [['in', 'c0', inward], ['out', 'c1.dashed', outward]];
const colorOf = (cluster, name) => {
  const index = cluster.nodes.findIndex(n => n.name === name);
  return index < 0 ? 'vacant' : `c${index % 8}`;
};

function health(n) {
  if (!n.alive) return badge('bad', 'down');
  const troubles = [
    !n.serving && badge('warn', 'not in step'), n.state !== 'active' && badge('warn', n.state),
    n.lowDisk && badge('bad', 'low disk'), n.inDoubt && badge('bad', 'damaged store'),
  ].filter(Boolean);
  return troubles.length ? troubles : badge('good', 'healthy');
}

async function nodes(get) {
  const cluster = await get('weir/v1/cluster'), alive = cluster.nodes.filter(n => n.alive);
  const perNode = figure => alive.map(n => [n.name, colorOf(cluster, n.name), figure(n)]);
  const ifAlive = cell => n => n.alive ? cell(n) : dim('–');
  return [
    h('h1', 'Nodes'),
    h('div', cluster.healthy ? notice('good', 'The cluster is healthy.') : cluster.problems.slice(0, 20).map(p => notice('bad', p))),
    facts({
      'Nodes up': `${alive.length} of ${cluster.nodes.length}`, Leader: cluster.leader || 'none', Topics: count(cluster.topics),
      Ledgers: count(cluster.ledgers), 'Under-replicated': count(cluster.underReplicated), 'Seen from': cluster.node,
    }),
    table(cluster.nodes, 'This node has not joined its cluster yet.', {
      Node: n => key(colorOf(cluster, n.name), n.name),
      Health: health,
      Role: n => n.name === cluster.leader ? 'leader' : n.voter ? 'voter' : 'non-voter',
      Address: n => n.httpAddr,
      CPU: ifAlive(n => gauge(n.usage.cpu)),
      Memory: ifAlive(n => gauge(n.usage.memory)),
      Network: ifAlive(n => gauge(Math.max(n.usage.networkIn, n.usage.networkOut))),
      'Bundles.number': n => count(n.bundles),
      'Topics.number': n => count(n.topics),
      'Clients.number': ifAlive(n => count(n.sessions)),
    }),
    h('div.charts',
      chart('nodes', 'Messages', rate, perNode(n => n.messageRate)),
      chart('nodes', 'Bytes', byteRate, perNode(n => n.byteRate)),
      chart('nodes', 'Load', percent, perNode(n => n.score))),
  ];
}

async function bundles(get, params) {
  const [cluster, all] = await Promise.all([get('weir/v1/cluster'), get('weir/v1/bundles')]);
  const matches = item => item.namespace.includes(params.search ?? '');
  const shown = all.filter(matches);
  const hex = hash => `0x${hash.toString(16).padStart(8, '0')}`, range = b => `${hex(b.lower)}_${hex(b.upper)}`;
  const share = hashes => `${hashes / 2 ** 32 * 100}%`;
  const owner = name => key(colorOf(cluster, name), name || 'unassigned', cluster.nodes.some(n => n.name === name && !n.alive) && [' ', badge('bad', 'down')]);
  return [
    h('h1', 'Bundles'),
    h('form', search('search', 'Search namespaces', params), cluster.nodes.map(n => owner(n.name)), owner('')),
    paged('bundles', params, 'offset', [...Map.groupBy(shown, b => b.namespace)], 'No namespace matches.', {
      'Namespace.text': ([namespace]) => link('topics', { namespace }, namespace),
      'Hash ranges by owner': ([, list]) => h('svg.ranges', list.map(b => h(`rect.${colorOf(cluster, b.owner)}`,
        { x: share(b.lower), width: share(b.upper - b.lower), height: '100%' },
        h('title', `${range(b)}: ${b.owner ?? 'unassigned'}, ${count(b.topics)} topics`)))),
      'Bundles.number': ([, list]) => count(list.length),
      'Topics.number': ([, list]) => count(list.reduce((sum, b) => sum + b.topics, 0)),
    }),
    h('h2', 'Recent splits and moves'),
    table(cluster.events.filter(matches).slice(0, 15), 'No bundle has split or moved.', {
      When: e => ago(e.time),
      'Namespace.text': e => e.namespace,
      Bundle: e => h('code', e.bundle),
      Change: e => e.kind === 'split' ? ['split at ', h('code', e.at)] : [owner(e.from), ' → ', owner(e.to)],
      'Why.text': e => e.reason,
    }),
    h('h2', 'Ranges'),
    paged('bundles', params, 'ranges', shown, 'No namespace matches.', {
      'Namespace.text': b => b.namespace,
      Bundle: b => h('code', range(b)),
      Owner: b => owner(b.owner),
      'Topics.number': b => count(b.topics),
      'Clients.number': b => count(b.sessions),
      'Messages.number': b => rate(b.messageRate),
      'Bytes.number': b => byteRate(b.byteRate),
    }),
  ];
}

// segments escapes a topic's or a namespace's name for a path.
function segments(name = '', wanted = 4) {
  const parts = name.replace('://', '/').split('/');
  if (parts.length !== wanted || parts.some(part => /^\.{0,2}$/.test(part))) throw new Error(`The address holds no full name: "${name}"`);
  return parts.map(encodeURIComponent).join('/');
}

function topicName(name) {
  const short = name.replace(/^persistent:\/\//, ''), cut = short.lastIndexOf('/') + 1;
  return [dim(short.slice(0, cut)), short.slice(cut)];
}

async function topics(get, params) {
  const path = params.namespace ? `weir/v1/namespaces/${segments(params.namespace, 2)}/topics` : 'weir/v1/topics';
  const page = await get(path, { ...params, limit: pageSize });
  const ifLoaded = cell => t => t.state === 'loaded' ? cell(t) : dim('–');
  const none = params.search ? 'No topic matches.' : ['There are no topics yet. Publish to one: ', h('code', 'echo hello | weir produce greetings')];
  return [
    h('h1', 'Topics', params.namespace && dim(` in ${params.namespace}`)),
    h('form', search('search', 'Search topics', params),
      h('label', 'Sort by ', h('select', { name: 'sort' }, ['name', 'backlog', 'rate', 'size'].map(by => h('option', { selected: by === params.sort }, by)))),
      dim(`${count(page.total)} found`)),
    table(page.topics, page.total ? 'This page is past the last topic.' : none, {
      'Topic.text': t => link('topic', { topic: t.name }, topicName(t.name)),
      Owner: t => t.owner || dim('–'),
      Traffic: ifLoaded(t => spark(t.name, inOut(t.rateIn, t.rateOut))),
      'In.number': ifLoaded(t => rate(t.rateIn)),
      'Out.number': ifLoaded(t => rate(t.rateOut)),
      'Stored.number': t => t.state === 'unknown' ? dim('–') : bytes(t.storedBytes),
      'Producers.number': ifLoaded(t => count(t.producers)),
      'Consumers.number': ifLoaded(t => count(t.consumers)),
      'Backlog.number': t => t.backlog === null ? dim('unknown') : count(t.backlog),
      State: t => ({ idle: dim('not loaded'), unknown: badge('bad', 'owner unreachable') })[t.state] ?? (t.reason && badge('warn', t.reason)),
    }),
    pager('topics', params, page.total),
  ];
}

// heading starts each of a topic's pages.
const heading = (topic, current) => [
  h('h1', topicName(topic)),
  h('nav', Object.entries({ topic: 'Overview', messages: 'Messages', ledgers: 'Ledgers' }).map(([view, text]) =>
    h('a', { href: address(view, { topic }), 'aria-current': view === current && 'page' }, text))),
];

async function topic(get, params) {
  const { topic } = params, path = segments(topic);
  const [stats, explained] = await Promise.all([get(`admin/v2/${path}/stats`), get(`weir/v1/topics/${path}/explain`)]);
  const byName = new Map(Object.entries(stats.subscriptions));
  const subscriptions = explained.filter(e => byName.has(e.subscription)).map(e => ({ ...byName.get(e.subscription), ...e }));
  const consumers = subscriptions.flatMap(s => s.consumers.map(c => ({ ...c, of: s })));
  const client = { Address: c => c.address, 'Client.text': c => c.clientVersion, Connected: c => ago(c.connectedSince) };
  return [
    heading(topic, 'topic'),
    h('div', stats.publishBlockedBy && notice('bad', `Publishes are held: ${stats.publishBlockedBy}.`)),
    facts({ Owner: stats.ownerBroker, 'Messages kept': count(stats.msgRetained), Stored: bytes(stats.storageSize), Deduplication: stats.deduplicationStatus.toLowerCase() }),
    h('div.charts',
      chart(topic, 'Messages', rate, inOut(stats.msgRateIn, stats.msgRateOut)),
      chart(topic, 'Bytes', byteRate, inOut(stats.msgThroughputIn, stats.msgThroughputOut)),
      chart(topic, 'Backlog', count, [['largest', 'c3', subscriptions.reduce((most, s) => Math.max(most, s.backlog), 0)]])),
    h('h2', 'Subscriptions'),
    paged('topic', params, 'subscriptions', subscriptions, 'The topic has no subscriptions.', {
      'Subscription.text': s => [s.subscription, h('div.dim', s.type !== 'None' && s.type, !s.isDurable && ' reader')],
      'Backlog.number': s => count(s.backlog),
      'Out.number': s => rate(s.msgRateOut),
      'Consumers.number': s => count(s.consumers.length),
      'Oldest unacknowledged': s => s.backlog
        ? [link('messages', { topic, subscription: s.subscription }, `#${s.oldestSequence}`), s.oldestTime && [', ', ago(s.oldestTime)]] : dim('–'),
      'Why.text': s => [s.reason && badge('warn', s.reason), s.explanation],
    }),
    h('h2', 'Consumers'),
    paged('topic', params, 'consumers', consumers, 'No consumer is connected.', {
      'Subscription.text': c => c.of.subscription,
      'Consumer.text': c => [c.consumerName, c.of.type === 'Failover' && c.of.activeConsumerName === c.consumerName && [' ', badge('good', 'active')]],
      ...client,
      'Out.number': c => rate(c.msgRateOut),
      'Permits.number': c => count(c.availablePermits),
      'Unacknowledged.number': c => count(c.unackedMessages),
    }),
    h('h2', 'Producers'),
    paged('topic', params, 'producers', stats.publishers, 'No producer is connected.', {
      'Producer.text': p => p.producerName, Access: p => p.accessMode, ...client, 'In.number': p => rate(p.msgRateIn),
    }),
  ];
}

async function messages(get, params) {
  const { topic, subscription = '' } = params, size = 20, path = segments(topic);
  const from = /^\d{1,15}$/.test(params.from) ? params.from : 0;
  const [list, last] = await Promise.all([
    get(`weir/v1/topics/${path}/messages`, { subscription, from, count: size }), get(`admin/v2/${path}/lastMessageId`)]);
  const end = last.entryId + Math.max(last.batchIndex, 0) + 1;
  const jump = (text, to) => link('messages', { ...params, from: Math.max(to, 0) }, text);
  return [
    heading(topic, 'messages'),
    h('form', h('label', 'From sequence ', h('input', { type: 'number', min: 0, name: 'from', value: params.from ?? '' })),
      jump('Oldest', 0), list.length > 0 && jump('Next →', list.at(-1).sequence + 1), jump('Newest', end - size),
      dim(subscription ? `What subscription "${subscription}" has yet to acknowledge. ` : '', 'Looking acknowledges nothing.')),
    table(list, 'There are no messages from here on.', {
      'Sequence.number': m => [m.sequence, h('div.dim', m.id)],
      Stored: m => m.time,
      'Key and properties.text': m => [m.subject && ['subject', m.subject], m.key && ['key', m.key], ...Object.entries(m.properties ?? {})]
        .filter(Boolean).map(([name, value]) => h('pre', dim(`${name.slice(0, 200)}: `), value.slice(0, 1000), value.length > 1000 && '…')),
      'Payload.text': m => m.unreadable ? dim(m.unreadable) : payload(m.payload),
    }),
  ];
}

async function ledgers(get, params) {
  const stats = await get(`admin/v2/${segments(params.topic)}/internalStats`);
  const columns = {
    'Ledger.number': l => l.ledgerId,
    State: l => [l.sealed ? dim('sealed ') : badge('c0', 'open'), l.underReplicated && badge('warn', 'under-replicated'), l.lost && badge('bad', 'partly lost')],
    Sequences: l => l.endSequence > l.firstSequence ? `${l.firstSequence}–${l.endSequence - 1}` : `from ${l.firstSequence}`,
    'Entries.number': l => l.entries ? count(l.entries) : dim('–'),
    'Size.number': l => l.size ? bytes(l.size) : dim('–'),
    Replication: l => `${l.stores.length}/${l.writeQuorum}/${l.ackQuorum}`,
    'Copies on': l => l.stores.map(s => s.alive ? badge('good', s.node) : badge('bad', s.node ? `${s.node} down` : 'a store that is gone')),
  };
  return [
    heading(params.topic, 'ledgers'),
    h('h2', 'Messages'),
    paged('ledgers', params, 'offset', stats.ledgers.toReversed(), 'No ledger holds messages of this topic.', columns),
    h('h2', 'Cursors and producer state'),
    table(stats.stateLedgers.toReversed(), 'No ledger holds state of this topic.', columns),
  ];
}

export const views = { nodes, bundles, topics, topic, messages, ledgers };
