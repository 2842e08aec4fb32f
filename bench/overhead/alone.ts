/** The measures of trialflow alone that take a few minutes at most. */
import { randomUUID } from 'node:crypto';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import type { TrialResult } from '../../core/result';
import { SUBMIT } from '../../test/support/policy';
import { eventually, runCli, startCli } from '../../test/support/processes';
import { makeTask } from '../../test/support/tasks';
import { writeTokenizer } from '../../test/activities/policy/tokens/fixture';
import { startEngine } from '../../test/activities/policy/mocks/engine';
import { sglang } from '../../test/activities/policy/mocks/sglang';
import { atMost, figure, inTempDir, median, noted, type Measure } from './measure';
import { Policy } from './policy';
import { Rig, timed } from './rig';

/** The seconds of the steps that grow with a trial. The others' fixed cost would hide how they do. */
const growing = ({ timings: { agent = NaN, snapshot = NaN, cleanup = NaN } }: TrialResult): number =>
  agent + snapshot + cleanup;

export const growth: Measure = ({ signal }) =>
  inTempDir((dir) =>
    Rig.with({ slots: 1, workerFlags: ['--tokenizers-dir', dir], signal }, async (rig) => {
      const { encode } = writeTokenizer(join(dir, 'chatml'), 'chatml');
      const task = await rig.addTask(0);
      const play = async (task: string, turns: number, more?: object): Promise<number> =>
        growing(await rig.run(rig.requestFor(task, rig.policy.add({ turns }), more)));
      const byTurns = (size: number): Promise<number> => play(task, 100 * size);
      const byFiles = async (size: number): Promise<number> =>
        play(await rig.addTask(1700 * size), 30, { credit: {} });
      const byTokens = async (size: number): Promise<number> => {
        const experts = { layers: 48, top_k: 8 };
        const reply = (_call: unknown, turn: number): { ids: number[] } => {
          const command = turn < 9 ? `: ${'x'.repeat(1100 * size)}` : SUBMIT;
          const call = JSON.stringify({ name: 'bash', arguments: { command } });
          return { ids: encode(`<tool_call>\n${call}\n</tool_call><|im_end|>`) };
        };
        const engine = await startEngine(sglang, reply, { experts });
        const policy = { ...engine.spec, tokenizer: 'chatml' };
        return growing(await rig.run({ task, policy }).finally(() => engine.close()));
      };

      await byTokens(1);
      const rows = [];
      for (const [what, seconds] of [
        ['1,000 turns against 100', byTurns],
        ['17,000 files against 1,700, with snapshots', byFiles],
        ['100K tokens against 10K, with routed experts', byTokens],
      ] as const)
        rows.push(atMost(`Time for ${what}`, ' ×', (await seconds(10)) / (await seconds(1)), 10));
      return rows;
    }),
  );

export const start: Measure = () =>
  inTempDir(async (dir) => {
    const task = join(__dirname, '..', '..', 'examples', 'tasks', 'slugify');
    const untilSlot = async (): Promise<number> => {
      const startedAt = Date.now();
      const { stdout } = await runCli(['run', task, '--agent', 'oracle', '--json', '--data-dir', dir]);
      const { submitted_at, timings } = JSON.parse(stdout) as TrialResult;
      return (Date.parse(submitted_at) - startedAt) / 1000 + (timings.queue ?? NaN);
    };
    const medianOf = async (take: () => Promise<number>): Promise<number> => {
      const seconds = [];
      for (let run = 0; run < 6; run++) seconds.push(await take());
      return median(seconds.slice(1));
    };
    return [
      atMost('`trialflow --help`', ' s', await medianOf(() => timed(() => runCli(['--help']))), 0.3),
      atMost(
        "A warm `run`, until its first trial has a slot, Temporal's start included",
        ' s',
        await medianOf(untilSlot),
        3,
      ),
    ];
  });

const DATASET_TASKS = 500;

/** The seconds until `trialflow run` first calls the policy, and the most memory that it has had by then. */
async function untilFirstCall(dir: string, rows: number): Promise<{ seconds: number; mb: number }> {
  const policy = new Policy();
  await policy.start();
  const [file, url] = [join(dir, `${rows}.jsonl`), policy.add({ turns: 1 })];
  const rowOf = (_: unknown, at: number): string =>
    JSON.stringify({
      prompt: 'Mend it. '.repeat(20),
      metadata: { instance_id: `task-${at % DATASET_TASKS}` },
    });
  writeFileSync(file, Array.from({ length: rows }, rowOf).join('\n'));
  const flags = ['--sandbox', 'local', '--data-dir', join(dir, 'data'), '--name', randomUUID()];
  const startedAt = performance.now();
  const cli = startCli(['run', file, '--base-url', url, '--model', 'scripted', ...flags]);
  try {
    const calledAt = await eventually('the first call', () => policy.callsTo(url)[0]);
    const peak = /VmHWM:\s+(\d+)/.exec(readFileSync(`/proc/${cli.child.pid}/status`, 'utf8'))?.[1];
    return { seconds: (calledAt - startedAt) / 1000, mb: Number(peak) / 1024 };
  } finally {
    await cli.stop('SIGINT');
    policy.close();
  }
}

export const dataset: Measure = () =>
  inTempDir(async (dir) => {
    for (let at = 0; at < DATASET_TASKS; at++) makeTask({}, join(dir, `task-${at}`));
    const pairs = [];
    for (let run = 0; run < 3; run++)
      pairs.push({ small: await untilFirstCall(dir, 10_000), large: await untilFirstCall(dir, 100_000) });
    const rows = [];
    for (const [key, what, unit] of [
      ['seconds', 'Time', 's'],
      ['mb', 'Memory', 'MB'],
    ] as const) {
      const [small, large] = [
        median(pairs.map((pair) => pair.small[key])),
        median(pairs.map((pair) => pair.large[key])),
      ];
      rows.push(
        atMost(`${what} until the first model call, 100,000 rows against 10,000`, ' ×', large / small, 1.5),
        noted('Those are', `${figure(large)} and ${figure(small)} ${unit}`),
      );
    }
    return rows;
  });
