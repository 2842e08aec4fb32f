/** What the deployment is doing now. */
import { isStuck, secondsSince } from '../../../core/progress';
import { causeOf, groupBy, sum } from '../../../core/scoreboard';
import type { Live } from '../../data';
import { bar, cells, h, segment, table, type Child } from '../dom';
import { counted, duration, whole } from '../format';
import type { Listing } from '../lists';
import { tile } from '../summary';
import { cancelButton, empty, link, panel, type Act } from './parts';

const MAX_LISTED = 200;
const MAX_MESSAGES = 5;
const HEALTH: Record<string, string> = {
  no_worker: 'No worker answers',
  no_temporal: 'Temporal does not answer',
};

const ago = (time: string, now: number): string =>
  duration(Math.max(Math.round(secondsSince(time, now)), 1)).replace('.0', '');
const termsOf = (labels: Record<string, string>): string =>
  Object.entries(labels)
    .map(([key, value]) => `${key}=${value}`)
    .join(' ') || 'every trial';

function liveTable(trials: Live['trials'], now: number, act: Act): Child[] {
  if (trials.length === 0) return [empty('No trial is running.')];
  const rows = trials.slice(0, MAX_LISTED).map(({ id, task, submitted_at, progress }) => {
    const { doing, turn, since, command, waiting, last_error } = progress;
    const row = cells(
      link({ trial: id }, id),
      h('span', `tag doing-${doing}`, doing),
      ago(since, now),
      h('code', 'detail', (doing === 'retrying' ? last_error : (waiting ?? command)) ?? ''),
      task,
      doing === 'creating' || doing === 'verifying' ? '–' : whole(turn),
      ago(submitted_at, now),
      cancelButton(id, act),
    );
    return h('tr', isStuck(progress, now) ? 'stuck' : '', ...row);
  });
  const more =
    trials.length > MAX_LISTED && h('p', 'note', `${whole(trials.length - MAX_LISTED)} more are moving.`);
  return [table('live', ['Trial', 'Doing', 'For', '', 'Task', 'Turn', 'Age', ''], rows), more];
}

function hostTable({ hosts }: Live): HTMLElement {
  if (hosts.length === 0) return empty('No worker has reported. Start one with "trialflow worker".');
  const rows = hosts.map(({ host, name, slots, used, closed, silent }) => {
    const state = silent ? 'silent' : (closed ?? 'taking trials');
    const row = cells(
      `${name} (${host})`,
      bar(segment('scored', used / slots)),
      `${used} of ${slots}`,
      state,
    );
    return h('tr', silent ? 'stuck' : '', ...row);
  });
  return table('', ['Host', '', 'Slots', 'State'], rows);
}

function failureList({ failures, now }: Live): Child[] {
  if (failures.length === 0) return [empty('No trial has failed.')];
  return [...groupBy(failures, causeOf)].flatMap(([cause, trials]) => [
    h('h3', '', `${cause}: ${counted(trials.length, 'trial')}`),
    ...[...groupBy(trials, ({ error }) => error?.message ?? '')]
      .slice(0, MAX_MESSAGES)
      .map(([message, [latest, ...rest]]) =>
        h(
          'div',
          'failure',
          h('pre', '', message.slice(0, 400)),
          latest &&
            h(
              'p',
              'note',
              link({ trial: latest.id }, latest.id),
              `, ${ago(latest.finished_at, now)} ago`,
              rest.length > 0 && `, and ${whole(rest.length)} more`,
            ),
        ),
      ),
  ]);
}

function pauseList({ pauses }: Live, wanted: Record<string, string>, act: Act): Child[] {
  const button = (verb: string, labels: Record<string, string>, text = verb): HTMLElement => {
    const onclick = (): void =>
      act(`${verb} ${termsOf(labels)}?`, 'POST', `v1/${verb.toLowerCase()}`, { labels });
    return h('button', { onclick }, text);
  };
  return [
    ...pauses.map((labels) => h('p', 'pause', h('code', '', termsOf(labels)), button('Resume', labels))),
    pauses.length === 0 && h('p', 'note', 'None is in force. Labels in the filter narrow a new one.'),
    h('p', 'pause', button('Pause', wanted, `Pause ${termsOf(wanted)}`)),
  ];
}

export function overviewView(
  live: Live,
  labels: Record<string, string>,
  act: Act,
): Omit<Listing, 'order'> & { order: Live['trials'] } {
  const { now, hosts, health, queued } = live;
  const stuck = (trial: Live['trials'][number]): number => Number(isStuck(trial.progress, now));
  const order = live.trials.toSorted(
    (a, b) => stuck(b) - stuck(a) || a.submitted_at.localeCompare(b.submitted_at),
  );
  const heard = hosts.filter(({ silent }) => !silent);
  const tiles = h(
    'section',
    'tiles',
    tile(
      'Slots in use',
      whole(sum(heard.map(({ used }) => used))),
      `of ${whole(sum(heard.map(({ slots }) => slots)))} on ${counted(heard.length, 'host')}`,
    ),
    tile('Queued', queued < 0 ? '–' : whole(queued), 'waiting for a slot'),
    tile('Stuck', whole(sum(order.map(stuck))), 'retrying, or at one thing for 5 min'),
    tile('Health', health === 'ok' ? 'ok' : 'down', HEALTH[health] ?? 'A worker answers'),
  );
  const elements = [
    tiles,
    panel('live', 'Live trials', ...liveTable(order, now, act)),
    h(
      'div',
      'panels',
      panel('hosts', 'Hosts', hostTable(live)),
      panel('pauses', 'Pauses', ...pauseList(live, labels, act)),
    ),
    panel('failures', 'Latest failures', ...failureList(live)),
  ];
  return { elements, order };
}
