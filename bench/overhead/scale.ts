/** The long measures: many trials at once, and many in a row. */
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit from 'p-limit';
import { isFinal } from '../../core/result';
import { within } from '../support/program';
import { countCpu } from './cpu';
import { atMost, figure, median, noted, type Measure } from './measure';
import { Rig, timed } from './rig';

const LIVE = 256;
const QUEUED = 10_000;
const IN_A_ROW = 5000;
const THINK_MS = 20_000;
const STEADY_SEC = 60;
const LIMIT_MS = 1_800_000;

const each = <T, R>(items: T[], atOnce: number, work: (item: T) => Promise<R>): Promise<R[]> => {
  const limit = pLimit(atOnce);
  return Promise.all(items.map((item) => limit(work, item)));
};

export const scale: Measure = ({ signal }) =>
  Rig.with({ slots: LIVE, signal }, async (rig) => {
    const { deployment, api, policy } = rig;
    const until = async (what: string, probe: () => boolean | Promise<boolean>): Promise<void> => {
      console.error(`Waiting for ${what}…`);
      if (!(await within(LIMIT_MS, signal, probe, 1000))) throw new Error(`Gave up waiting for ${what}`);
    };
    const task = await rig.addTask(0);
    await rig.ours(task, 8, { turns: 20 });
    const idleMb = rig.workerMemoryMb();

    // The live trials go on until `turns` is lowered.
    const script = { turns: Infinity, think: () => sleep(THINK_MS) };
    const urls = Array.from({ length: LIVE }, () => policy.add(script));
    const allCalledSince = (at: number) => (): boolean =>
      urls.every((url) => (policy.callsTo(url).at(-1) ?? 0) > at);
    const live = await each(urls, 8, (url) => rig.submit(rig.requestFor(task, url)));
    // A first call comes before the sandbox.
    await until('the live trials', () => urls.every((url) => policy.callsTo(url).length > 1));
    const cpuSince = countCpu(deployment);
    await sleep(1000 * STEADY_SEC, undefined, { signal });
    const cpu = { per: `A second of ${LIVE} live trials`, ms: cpuSince(STEADY_SEC) };
    const perTrialMb = (rig.workerMemoryMb() - idleMb) / LIVE;
    const sandboxes = (await deployment.containers()).length;

    let queued: string[] = [];
    const queueingCpu = countCpu(deployment);
    const queueingSec = await timed(async () => {
      queued = await each(Array(QUEUED).fill({ task, agent: { name: 'nop' } }), 8, (request: object) =>
        rig.submit(request),
      );
      await until('the queue', async () => (await deployment.slotBacklog()) >= QUEUED);
    });
    const perQueued = { per: 'Queueing a trial beside them', ms: queueingCpu(QUEUED) };
    const queuedMb = rig.workerMemoryMb();

    await deployment.worker.stop('SIGKILL');
    const killedAt = performance.now();
    const resumeSec = await timed(async () => {
      deployment.worker = await deployment.startWorker();
      await until('the live trials to resume', allCalledSince(killedAt));
    });

    script.turns = 0;
    console.error('Waiting for the results…');
    const results = await Promise.all(live.map((id) => api.result(id)));
    // The kill interrupted each agent loop once. Any other retry is a missed heartbeat or a fault.
    const disturbed = results.filter(({ retries }) => retries.length > 1 || retries[0]?.attempt !== 2).length;
    const lost = results.filter(({ status }) => status !== 'scored').length + LIVE - sandboxes;
    await deployment.drain();
    const waiting = await each(queued, 8, (id) => api.get(id));
    const ran = waiting.filter(isFinal);
    return [
      { ...atMost(`Lost of ${LIVE} live trials`, '', lost, 0), cpu },
      {
        ...atMost(
          `Lost of ${figure(QUEUED)} queued behind them, when ${figure(ran.length)} had run`,
          '',
          ran.filter(({ status }) => status !== 'scored').length,
          0,
        ),
        cpu: perQueued,
      },
      atMost('Live trials that missed a heartbeat', '', disturbed, 0),
      atMost("The worker's memory for each live trial", ' MB', perTrialMb, 2),
      noted("The worker's memory in all, with the queue full", `${figure(queuedMb)} MB`),
      noted('Trials queued a second', figure(QUEUED / queueingSec)),
      noted('From SIGKILL of the worker until every live trial has called again', `${figure(resumeSec)} s`),
    ];
  });

export const memory: Measure = ({ signal }) =>
  Rig.with({ slots: 8, workerFlags: ['--sandbox', 'local'], signal }, async (rig) => {
    const task = await rig.addTask(0);
    const samples: number[] = [];
    await each(Array(IN_A_ROW).fill({ turns: 1 }), 12, async (script: { turns: number }) => {
      await rig.run(rig.requestFor(task, rig.policy.add(script)));
      if (samples.push(rig.workerMemoryMb()) % 250 === 0)
        console.error(`${samples.length} trials: ${figure(rig.workerMemoryMb())} MB`);
    });
    const thousands = [1, 2, 3, 4, 5].map((nth) => median(samples.slice(1000 * (nth - 1), 1000 * nth)));
    const [, warm = NaN, , , last = NaN] = thousands;
    return [
      {
        what: `The worker's memory in each thousand of ${figure(IN_A_ROW)} trials`,
        ours: `${thousands.map((mb) => figure(mb)).join(', ')} MB`,
        target: 'flat',
        met: last <= 1.1 * warm,
      },
    ];
  });
