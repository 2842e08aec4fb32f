/** What checkpoints cost a trial, and how soon a fork or a move goes on from one. */
import { readFileSync, statSync } from 'node:fs';
import { loadavg } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { lineSchema } from '../../core/checkpoints';
import type { TrialResult } from '../../core/result';
import { FILE } from '../../store/store';
import { within } from '../support/program';
import { processMs } from './cpu';
import { atMost, figure, median, noted, type Measure, type Row } from './measure';
import type { Script } from './policy';
import { Rig, timed } from './rig';

const IMAGE_FILES = 50_000;
const TURNS = 30;
const REPEATS = 3;
const TARGET_PERCENT = 5;
const THINK_MS = 1000;
const CHECKPOINTS = { checkpoints: { every_turns: 1 } };

/** Brings the image's regular files to IMAGE_FILES, in folders of about 10, as installed packages are. */
const PACKAGES = `RUN for n in $(seq $((${IMAGE_FILES} - $(find / -xdev -type f | wc -l)))); do \\
  d=/usr/local/lib/site-packages/package_$((n / 500))/module_$((n / 10)); [ -d $d ] || mkdir -p $d; echo $n >$d/file_$n.py; done
`;
const INSTALL =
  'mkdir /opt/installed && head -c 200000000 /dev/urandom | split -b 100000 -a 4 - /opt/installed/';

const think = (): Promise<void> => sleep(THINK_MS);
const edits = (turn: number): boolean => turn % 3 === 1;
const work = (turn: number): string => (edits(turn) ? `echo ${turn} >>d1/f${20 + (turn % 20)}.py` : 'ls d1');
const SCRIPT: Script = { turns: TURNS, command: work, think };

const listed = (values: number[]): string => values.map((value) => figure(value)).join(', ');
const load = (): Row => noted('Load average of the last minute', figure(loadavg()[0] ?? NaN, 2));

function withImage(
  slots: number,
  signal: AbortSignal,
  use: (rig: Rig, task: string) => Promise<Row[]>,
): Promise<Row[]> {
  return Rig.with({ slots, isShared: true, signal }, async (rig) => {
    const task = await rig.addTask(1700, PACKAGES);
    await rig.ours(task, 1, { turns: 2 }, CHECKPOINTS);
    return use(rig, task);
  });
}

/** A checkpoint that failed would pass for a cheap one. */
async function play(
  rig: Rig,
  task: string,
  script: Script,
  more: object = {},
): Promise<TrialResult & { calls: number[] }> {
  const url = rig.policy.add(script);
  const result = await rig.run(rig.requestFor(task, url, more));
  const { exact, end } = result.checkpoints ?? {};
  if ('checkpoints' in more && (exact?.length !== script.turns || end !== 'exact'))
    throw new Error(`A trial lacks checkpoints: ${JSON.stringify(result.checkpoints)}`);
  return { ...result, calls: rig.policy.callsTo(url) };
}

/** The percentage that checkpoints add to `count` trials at once, for each pair of runs. The order within a pair alternates. */
async function addedPercents(rig: Rig, task: string, count: number, pairs: number): Promise<number[]> {
  const run = (more: object): Promise<number> =>
    timed(() => Promise.all(Array.from({ length: count }, () => play(rig, task, SCRIPT, more))));
  const percents = [];
  for (let pair = 0; pair < pairs; pair++) {
    const early = pair % 2 === 0 ? await run({}) : undefined;
    const [seconds, plain] = [await run(CHECKPOINTS), early ?? (await run({}))];
    console.error(`${count} at once: ${figure(seconds)} s against ${figure(plain)} s`);
    percents.push(100 * (seconds / plain - 1));
  }
  return percents;
}

/** Of a turn, in the sandbox's control group and in the worker. Other work on the machine is in neither. */
async function cpuSeconds(rig: Rig, task: string, more: object): Promise<number> {
  const { deployment } = rig;
  const [from, to] = [2, 11];
  const readings: Promise<number>[] = [];
  const read = async (): Promise<number> => {
    const [container] = await deployment.containers();
    const stats = await deployment.docker
      .getContainer(container?.id ?? '')
      .stats({ stream: false, 'one-shot': true });
    return stats.cpu_stats.cpu_usage.total_usage / 1e9 + processMs(deployment.worker.pid) / 1000;
  };
  const command = (turn: number): string => {
    if (turn === from || turn === to) readings.push(read());
    return work(turn);
  };
  await play(rig, task, { turns: to + 2, command, think }, more);
  const [before = NaN, after = NaN] = await Promise.all(readings);
  return (after - before) / (to - from);
}

/** For each turn, the files that the store got for the checkpoint after it: its layer, and its part of the journal. */
function storedBytes({ deployment: { trialsDir } }: Rig, id: string): number[] {
  const { points } = lineSchema.parse(
    JSON.parse(readFileSync(join(trialsDir, id, FILE.checkpoints), 'utf8')),
  );
  return points
    .slice(1)
    .map(({ folder, file, bytes }) => bytes + statSync(join(trialsDir, folder, file)).size);
}

export const checkpoints: Measure = ({ signal }) =>
  withImage(1, signal, async (rig, task) => {
    const percents = await addedPercents(rig, task, 1, REPEATS);
    const busy = load();
    const cpu = (await cpuSeconds(rig, task, CHECKPOINTS)) - (await cpuSeconds(rig, task, {}));
    const bytes = storedBytes(rig, (await play(rig, task, { turns: 10, command: work }, CHECKPOINTS)).id);
    const bytesOf = (isEdit: boolean): string =>
      `${figure(median(bytes.filter((_, turn) => edits(turn) === isEdit)) / 1000)} kB`;
    return [
      atMost(`Wall time added to ${TURNS} turns of a 1 s policy`, ' %', median(percents), TARGET_PERCENT),
      noted('Each pair of runs', `${listed(percents)} %`),
      busy,
      noted('CPU time of one capture', `${figure(cpu, 2)} s`),
      noted('Stored for a turn that changes nothing', bytesOf(false)),
      noted('Stored for a turn that edits a file of 8 kB', bytesOf(true)),
    ];
  });

export const checkpointsAtOnce: Measure = ({ signal }) =>
  withImage(8, signal, async (rig, task) => {
    const rows: Row[] = [];
    for (const count of [2, 4, 8]) {
      const [percent = NaN] = await addedPercents(rig, task, count, 1);
      rows.push(noted(`Wall time added to ${count} trials at once`, `${figure(percent)} %`), load());
      if (percent > 4 * TARGET_PERCENT) break;
    }
    return rows;
  });

async function secondsToFirstCall(rig: Rig, task: string, more: object): Promise<number> {
  const submittedAt = performance.now();
  const { calls } = await play(rig, task, { turns: 1 }, more);
  return ((calls[0] ?? NaN) - submittedAt) / 1000;
}

/** The seconds until `drain --move` returns, and until every trial has called the policy from the other host. */
async function drainSeconds(rig: Rig, task: string, count: number): Promise<[number, number]> {
  const { deployment, policy, api, signal } = rig;
  const urls = Array.from({ length: count }, () => policy.add({ ...SCRIPT, turns: 1000 }));
  const ids = await Promise.all(urls.map((url) => rig.submit(rig.requestFor(task, url, CHECKPOINTS))));
  const until = async (holds: (calls: number[]) => boolean): Promise<void> => {
    if (!(await within(120_000, signal, () => urls.every((url) => holds(policy.callsTo(url))))))
      throw new Error('A trial has stopped calling the policy');
  };
  await until(({ length }) => length > 5);
  await deployment.startWorker(deployment.addHost());
  const startedAt = performance.now();
  await deployment.drain(['--move']);
  const emptyAt = performance.now();
  await until((calls) => calls.some((at) => at > emptyAt));
  const resumedAt = performance.now();
  for (const id of ids) await api.cancel(id);
  for (const id of ids)
    if ((await api.result(id)).moves?.[0]?.cause !== 'drained') throw new Error('A trial did not move');
  return [(emptyAt - startedAt) / 1000, (resumedAt - startedAt) / 1000];
}

export const restores: Measure = ({ signal }) =>
  withImage(4, signal, async (rig, task) => {
    const parent = await play(rig, task, { turns: TURNS, command: work }, CHECKPOINTS);
    const installer = await play(
      rig,
      task,
      { turns: 4, command: (turn) => (turn === 1 ? INSTALL : 'true'), think },
      CHECKPOINTS,
    );
    const [, , afterInstall = NaN, next = NaN] = installer.calls;
    const starts = Object.entries({
      'a plain trial': {},
      [`a fork at the last of ${TURNS} turns`]: { fork_of: { trial: parent.id, turn: TURNS - 1 } },
      'a fork after the 200 MB': { fork_of: { trial: installer.id, turn: 3 } },
    }).map(([what, more]) => ({ what, more, seconds: [] as number[] }));
    for (let round = 0; round < REPEATS; round++)
      for (const { more, seconds } of starts) seconds.push(await secondsToFirstCall(rig, task, more));
    const [empty, resumed] = await drainSeconds(rig, task, 4);
    return [
      noted(
        'Stored for a turn that installs 200 MB in 2,000 files',
        `${figure((storedBytes(rig, installer.id)[1] ?? NaN) / 1e6)} MB`,
      ),
      noted('The turn after it, with its 1 s of sampling', `${figure((next - afterInstall) / 1000)} s`),
      ...starts.map(({ what, seconds }) =>
        noted(`From submitting ${what} to its first model call`, `${figure(median(seconds))} s`),
      ),
      noted('`drain --move` of a host with 4 trials', `${figure(empty)} s`),
      noted('The same, until all 4 sample on the other host', `${figure(resumed)} s`),
      load(),
    ];
  });
