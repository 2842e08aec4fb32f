/** A simulated training step: how long it takes, and how much of that time the engine has work. */
import { join } from 'node:path';
import { roll } from '../chaos/plan';
import { withEngine, type Load } from './engine';
import { runHarbor } from './harbor';
import { figure, noted, type Measure } from './measure';
import { Rig, timed } from './rig';

const GROUPS = 4;
const GROUP_SIZE = 8;
const TRIALS = GROUPS * GROUP_SIZE;
/** More than the engine has slots, so that one trial can sample while another runs a command. */
const SANDBOXES = 16;
const MEDIAN_TURNS = 8;
const SEED = 1;

/** Evenly spaced quantiles of a log-logistic distribution. The seed only orders them, so every seed has the tail. */
function longTailedLengths(): number[] {
  return Array.from({ length: TRIALS }, (_, rank) => {
    const odds = (rank + 0.5) / (TRIALS - rank - 0.5);
    return { turns: Math.max(2, Math.round(MEDIAN_TURNS * odds ** 0.4)), order: roll(SEED, rank) };
  })
    .sort((a, b) => a.order - b.order)
    .map(({ turns }) => turns);
}

/** The step if only sampling took time. All slots then turn over together, so it goes round by round. */
function idealSeconds({ slots, samplingMs, lengths }: Load): number {
  const [turnsLeft, queued] = [lengths.slice(0, SANDBOXES), lengths.slice(SANDBOXES)];
  let rounds = 0;
  for (; turnsLeft.length > 0; rounds++)
    for (const turns of turnsLeft.splice(0, slots))
      turnsLeft.push(...(turns > 1 ? [turns - 1] : queued.splice(0, 1)));
  return (rounds * samplingMs) / 1000;
}

/** Throws unless all `n` members score 1. */
async function runGroup(rig: Rig, request: object, n: number): Promise<void> {
  const { rewards } = await rig.runGroup({ ...request, n });
  if (rewards.some((reward) => reward !== 1)) throw new Error('A group was not solved');
}

export const step: Measure = ({ harbor, signal }) =>
  Rig.with({ slots: SANDBOXES, signal }, async (rig) => {
    const task = await rig.addTask(0);
    const load: Load = { slots: 8, samplingMs: 1000, lengths: longTailedLengths() };
    // The first group of a deployment is part of its start-up.
    await withEngine({ ...load, lengths: [2] }, (url) => runGroup(rig, rig.requestFor(task, url), 1));

    const ours = await withEngine(load, (url) =>
      timed(() =>
        Promise.all(
          Array.from({ length: GROUPS }, () => runGroup(rig, rig.requestFor(task, url), GROUP_SIZE)),
        ),
      ),
    );
    const { rewardedSec: peer } = await withEngine(load, (url) =>
      runHarbor(harbor, {
        taskDir: join(rig.deployment.tasksDir, task),
        count: TRIALS,
        atOnce: SANDBOXES,
        agent: ['-a', 'harbor_peer:BareAgent', '--agent-kwarg', `url=${url}`],
        signal,
      }),
    );

    const ideal = idealSeconds(load);
    const calls = load.lengths.reduce((sum, turns) => sum + turns);
    const busySec = (calls * load.samplingMs) / 1000 / load.slots;
    const busy = (seconds: number): string => `${figure((100 * busySec) / seconds)} %`;
    return [
      {
        what: `A training step of ${GROUPS} groups of ${GROUP_SIZE}, with ${calls} calls to ${load.slots} engine slots`,
        ours: `${figure(ours)} s (${figure(ours / peer, 2)} ×)`,
        peer: `${figure(peer)} s`,
      },
      { what: 'The share of that step for which the engine is busy', ours: busy(ours), peer: busy(peer) },
      noted('The same two with no overhead at all, computed', `${figure(ideal)} s, ${busy(ideal)}`),
    ];
  });
