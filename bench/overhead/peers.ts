/** The measures that have a peer. */
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { mean } from '../../core/scoreboard';
import { countCpu, type CpuTimes } from './cpu';
import { bareShell, containersAlone, recordingShell, shellsAlone } from './floors';
import { harborSeconds } from './harbor';
import { against, atMost, figure, inTempDir, noted, median, type Measure, type Row } from './measure';
import { exec, Rig, timed, type Played } from './rig';

const FILES = 1700;

/** We and the peer take turns, so that a slow spell of the machine hits both. */
export const ROUNDS = 3;

/** The first is left out: it is sampled while the sandbox starts. */
export const turnsMs = ({ calls: [times = []] }: Played): number[] =>
  times.slice(2).map((at, turn) => at - (times[turn + 1] ?? 0));

async function turnMs(
  average: (values: number[]) => number,
  ours: () => Promise<Played>,
  peer: () => Promise<Played>,
): Promise<[number, number]> {
  const [own, peers]: [number[], number[]] = [[], []];
  for (let round = 0; round < ROUNDS; round++) {
    own.push(...turnsMs(await ours()));
    peers.push(...turnsMs(await peer()));
  }
  return [average(own), average(peers)];
}

export const turn: Measure = ({ miniPython, signal }) =>
  Rig.with({ slots: 1, signal }, async (rig) => {
    const task = await rig.addTask(FILES);
    const plain = { turns: 100 };
    // About as often as real runs change a file.
    const editing = { turns: 100, command: (n: number) => `echo ${n}${n % 5 === 0 ? ' >>d0/f1.py' : ''}` };
    const credit = { credit: { utility: 'reward', control: false } };
    await rig.ours(task, 1, plain);
    const bare = await turnMs(
      median,
      () => rig.ours(task, 1, plain),
      () => rig.mini(miniPython, task, 1, plain),
    );
    // A median would see only the turns that change nothing.
    const withSnapshot = await turnMs(
      (values) => mean(values) ?? NaN,
      () => rig.ours(task, 1, editing, credit),
      () => rig.mini(miniPython, task, 1, editing, 'snapshot'),
    );
    return [
      against('A turn, one trial', ' ms', bare, { atMost: 0.1 }),
      against('The same with a snapshot of 1,700 files', ' ms', withSnapshot, { atMost: 0.2 }),
    ];
  });

export const command: Measure = ({ miniPython, signal }) =>
  Rig.with({ slots: 1, signal }, async (rig) => {
    const [task, script] = [await rig.addTask(FILES), { turns: 100 }];
    const args = [
      join(__dirname, 'command_client.py'),
      rig.deployment.gateway.ready.url,
      task,
      String(script.turns),
    ];
    const env = { ...process.env, PYTHONPATH: join(__dirname, '../../python/src') };
    const [turns, commands, execs]: [number[], number[], number[]] = [[], [], []];
    await rig.ours(task, 1, script);
    for (let round = 0; round < ROUNDS; round++) {
      turns.push(...turnsMs(await rig.ours(task, 1, script)));
      const { stdout } = await exec(miniPython, args.map(String), { env, signal });
      const [ours, peer] = z.tuple([z.array(z.number()), z.array(z.number())]).parse(JSON.parse(stdout));
      commands.push(...ours);
      execs.push(...peer);
    }
    return [
      against(
        "A command from Python, against a built-in agent's turn",
        ' ms',
        [median(commands), median(turns)],
        { atMost: 2 },
      ),
      against('The same against `docker exec`', ' ms', [median(commands), median(execs)], { atMost: 0.25 }),
    ];
  });

/** The rates of `units` of work, given in seconds. Ours runs before and after the peer's, for the same reason. */
async function rates(
  { deployment }: Rig,
  units: number,
  ours: () => Promise<number>,
  peer: () => Promise<number>,
): Promise<{ both: [number, number]; ms: CpuTimes }> {
  const before = await ours();
  const peers = await peer();
  const cpuSince = countCpu(deployment);
  const after = await ours();
  return { both: [(2 * units) / (before + after), units / peers], ms: cpuSince(units) };
}

export const throughput: Measure = async ({ miniPython, signal }) => {
  const [count, script] = [16, { turns: 100 }];
  const turns = count * script.turns;
  const onRig = <T>(isShared: boolean, use: (rig: Rig, task: string) => Promise<T>): Promise<T> =>
    Rig.with({ slots: count, isShared, signal }, async (rig) => {
      const task = await rig.addTask(0);
      await rig.ours(task, 4, script);
      return use(rig, task);
    });
  const ours = async (rig: Rig, task: string): Promise<number> =>
    (await rig.ours(task, count, script)).seconds;
  const { both, ms, bareSec, recordingSec } = await onRig(false, async (rig, task) => ({
    ...(await rates(
      rig,
      turns,
      () => ours(rig, task),
      async () => (await rig.mini(miniPython, task, count, script)).seconds,
    )),
    bareSec: await shellsAlone(rig, task, { count, script }, bareShell),
    recordingSec: await inTempDir((dir) =>
      shellsAlone(rig, task, { count, script }, recordingShell(rig.deployment.docker, dir)),
    ),
  }));
  const separate = await onRig(
    true,
    async (rig, task) => (2 * turns) / ((await ours(rig, task)) + (await ours(rig, task))),
  );
  const [, peer] = both;
  const rate = (seconds: number): string =>
    `${figure(turns / seconds)} (${figure(turns / seconds / peer, 2)} ×)`;
  return [
    {
      ...against('Turns a second, 16 trials × 100 turns', '', both, { atLeast: 6 }),
      cpu: { per: 'A turn of 100, with its share of its trial', ms },
    },
    against('The same with a separate Temporal', '', [separate, peer], { atLeast: 6 }),
    noted('The same for bare containers with a shell attached', rate(bareSec)),
    noted('The same with only a synced reply and a recorded command added', rate(recordingSec)),
  ];
};

export const trials: Measure = ({ harbor, signal }) =>
  Rig.with({ slots: 8, signal }, async (rig) => {
    const count = 48;
    const task = await rig.addTask(0);
    const oracle = async (): Promise<void> => {
      if ((await rig.run({ task, agent: { name: 'oracle' } })).reward !== 1)
        throw new Error('The oracle failed');
    };
    await oracle();
    const { both, ms } = await rates(
      rig,
      count,
      () => timed(() => Promise.all(Array.from({ length: count }, oracle))),
      () => harborSeconds(harbor, join(rig.deployment.tasksDir, task), count, 8),
    );
    const row = against('Trials a minute, oracle, 8 at once', '', [60 * both[0], 60 * both[1]], {
      atLeast: 3,
    });
    return [{ ...row, cpu: { per: 'An oracle trial', ms } }];
  });

export const added: Measure = ({ miniPython, signal }) =>
  Rig.with({ slots: 32, signal }, async (rig) => {
    const task = await rig.addTask(0);
    const script = { turns: 100, think: () => sleep(1000) };
    const percent = (seconds: number, ideal: number): number => 100 * (seconds / ideal - 1);
    const whole = ({ seconds }: Played): number => percent(seconds, script.turns);
    const looping = ({ calls }: Played): number =>
      percent(median(calls.map((times) => (times.at(-1) ?? 0) - (times[0] ?? 0))) / 1000, script.turns - 1);
    await rig.ours(task, 1, { turns: 100 });
    const ours = await rig.ours(task, 32, script);
    const peer = await rig.mini(miniPython, task, 32, script);
    const docker = (100 * (await containersAlone(rig, task, 32))) / script.turns;
    const shells = percent(await shellsAlone(rig, task, { count: 32, script }, bareShell), script.turns);
    const row = (what: string, of: (played: Played) => number, limit: number): Row => ({
      ...atMost(what, ' %', of(ours), Number(limit.toFixed(1))),
      peer: `${figure(of(peer))} %`,
    });
    return [
      row('Wall time added to 32 trials × 100 turns of a 1 s policy', whole, docker + 2),
      row("The same, from a trial's first turn to its last", looping, 5),
      noted('The same, for Docker alone to make and remove 32 containers', `${figure(docker)} %`),
      noted('The same for bare containers with a shell attached', `${figure(shells)} %`),
    ];
  });
