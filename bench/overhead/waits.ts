/** The waits around the turns, in which a trainer's GPUs have nothing to do. */
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { memberId } from '../../core/advantages';
import { BASE_IMAGE } from '../../test/support/base-image';
import { writeFiles } from '../../test/support/tasks';
import { within } from '../support/program';
import { against, atMost, figure, median, noted, type Measure, type Row } from './measure';
import { exec, Rig, timed } from './rig';

const NOP = { agent: { name: 'nop' } };
const times = <T>(count: number, make: (index: number) => T): T[] =>
  Array.from({ length: count }, (_, at) => make(at));

export const order: Measure = ({ signal }) =>
  Rig.with({ slots: 4, signal }, async (rig) => {
    const request = { task: await rig.addTask(0), agent: { name: 'oracle' }, n: 4 };
    const groups = await Promise.all(times(8, () => rig.runGroup(request)));
    const endsOf = async ({ trial_ids }: { trial_ids: string[] }): Promise<number[]> =>
      Promise.all(trial_ids.map(async (id) => Date.parse((await rig.api.result(id)).finished_at)));
    const ends = await Promise.all(groups.map(endsOf));
    const after = ends
      .map((own) => ends.flat().filter((at) => at <= Math.max(...own)).length)
      .sort((a, b) => a - b);
    return [
      {
        what: 'Trials that had ended as each of 8 groups of 4 did, on 4 slots',
        ours: after.join(', '),
        target: '≤ 4k + 3',
        met: after.every((count, at) => count <= 4 * (at + 1) + 3),
      },
    ];
  });

export const firstCall: Measure = ({ signal }) =>
  Rig.with({ slots: 4, signal }, async (rig) => {
    const task = await rig.addTask(0);
    const [ours, bare]: [number[], number[]] = [[], []];
    for (let round = 0; round < 20; round++) {
      const [url, startedAt] = [rig.policy.add({ turns: 1 }), performance.now()];
      await rig.run(rig.requestFor(task, url));
      ours.push((rig.policy.callsTo(url)[0] ?? NaN) - startedAt);
      bare.push(1000 * (await timed(() => exec('docker', ['run', '--rm', task, 'true']))));
    }
    const both = [median(ours.slice(5)), median(bare.slice(5))] satisfies [number, number];
    return [
      against('From submitting to the first model call, against `docker run`', ' ms', both, { atMost: 0.5 }),
    ];
  });

export const credit: Measure = ({ signal }) =>
  Rig.with({ slots: 4, signal }, async (rig) => {
    const task = await rig.addTask(100);
    writeFiles(join(rig.deployment.tasksDir, task), {
      'tests/test.sh': '#!/bin/bash\nsleep 8\ngrep -c solved d0/f1.py >/logs/verifier/reward.txt\n',
    });
    const seconds = (more?: object): Promise<number> =>
      timed(async () => {
        const url = rig.policy.add({ turns: 2, command: () => 'echo solved >>d0/f1.py' });
        const result = await rig.run(rig.requestFor(task, url, more));
        if (more && result.credit?.blocks[0]?.delta !== 1) throw new Error('The edit got no credit');
      });
    const [credited, plain]: [number[], number[]] = [[], []];
    for (let round = 0; round < 3; round++) {
      plain.push(await seconds());
      credited.push(await seconds({ credit: { utility: 'reward' } }));
    }
    const what = 'A result with credit and its control, against one without, for a verifier of 8 s';
    return [against(what, ' s', [median(credited), median(plain)], { atMost: 1.3 })];
  });

/** From the result of the trial in the only slot, until the trial that waited for it calls the policy. */
function afterQueueing(prefetch: number, signal: AbortSignal): Promise<number> {
  return Rig.with({ slots: 1, workerFlags: ['--prefetch', String(prefetch)], signal }, async (rig) => {
    const ahead = rig.ours(await rig.addTask(0), 1, { turns: 1, think: () => sleep(10_000) });
    const task = rig.writeTask('', 'unbuilt');
    writeFiles(join(rig.deployment.tasksDir, task), {
      'task.toml': '',
      'environment/Dockerfile': `FROM ${BASE_IMAGE}\nRUN sleep 5; : ${randomUUID()}\n`,
    });
    await sleep(1000);
    const [freedAt, { calls }] = await Promise.all([
      ahead.then(() => performance.now()),
      rig.ours(task, 1, { turns: 1 }),
    ]);
    return ((calls[0]?.[0] ?? NaN) - freedAt) / 1000;
  });
}

export const prefetch: Measure = async ({ signal }) => [
  against(
    'From the result of the trial ahead to the first model call, for a build of 5 s, against `--prefetch 0`',
    ' s',
    [await afterQueueing(2, signal), await afterQueueing(0, signal)],
    { atMost: 1 },
  ),
];

const QUEUED = 1024;

/** The seconds until every one of `count` submissions is accepted, and until `trials` wait in the slot queue. */
function burst(
  count: number,
  signal: AbortSignal,
  submit: (rig: Rig, task: string) => Promise<string[]>,
): Promise<{ acceptedSec: number; startedSec: number; unread: number }> {
  return Rig.with({ slots: 1, signal }, async (rig) => {
    const task = await rig.addTask(0);
    await rig.runGroup({ task, ...NOP, n: 16 });
    await rig.deployment.drain();
    const [few, startedAt] = [pLimit(8), performance.now()];
    const since = (): number => (performance.now() - startedAt) / 1000;
    const ids = (await Promise.all(times(count, () => few(() => submit(rig, task))))).flat();
    const acceptedSec = since();
    // The last to be accepted are those that have no workflow yet.
    const read = await Promise.allSettled(ids.slice(-16).map((id) => rig.api.get(id)));
    // A drained host may have one poll left open, and sends that trial back.
    if (
      !(await within(
        600_000,
        signal,
        async () => (await rig.deployment.slotBacklog()) >= ids.length - 1,
        500,
      ))
    )
      throw new Error('Gave up waiting for the queue');
    return {
      acceptedSec,
      startedSec: since(),
      unread: read.filter(({ status }) => status === 'rejected').length,
    };
  });
}

export const queueing: Measure = async ({ signal }) => {
  const singly = await burst(QUEUED, signal, async (rig, task) => [await rig.submit({ task, ...NOP })]);
  const rows: Row[] = [];
  for (const size of [8, 16]) {
    const grouped = await burst(QUEUED / size, signal, async (rig, task) => {
      const id = randomUUID();
      await rig.api.submitGroup(id, { task, ...NOP, n: size });
      return times(size, (index) => memberId(id, index));
    });
    const rates = [QUEUED / grouped.acceptedSec, QUEUED / singly.acceptedSec] satisfies [number, number];
    rows.push(
      against(
        `Trials accepted a second, of ${figure(QUEUED, 4)}: in groups of ${size}, against one by one`,
        '',
        rates,
        { atLeast: 10 },
      ),
      atMost('Of the last of them, ids that could not be read at once', '', grouped.unread, 0),
      {
        ...noted('Until the last workflow waits for a slot', `${figure(grouped.startedSec)} s`),
        peer: `${figure(singly.startedSec)} s`,
      },
    );
  }
  return rows;
};
