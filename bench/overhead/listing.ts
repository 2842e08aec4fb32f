/** Whether lists and the dashboard depend on the store's size, and whether the dashboard slows trials. */
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setImmediate as breathe, setTimeout as sleep } from 'node:timers/promises';
import { resultOf, zeroVerdict } from '../../core/outcome';
import { atMost, figure, median, noted, type Measure, type Row } from './measure';
import { Rig, timed } from './rig';

const SIZES = [2000, 200_000] as const;
const LOOKS = 40;
const PAGES = {
  'A page of 100 by label': 'v1/trials?label=half=1',
  'A list with an unmatched label': 'v1/trials?label=no=such',
  "The dashboard's overview": 'ui/api/overview',
};

/** As the first release leaves them: results, and no index. One in twenty has failed. */
async function fill(dir: string, count: number): Promise<void> {
  for (let n = 0; n < count; n++) {
    const [id, at] = [`made-${n}`, Date.now() - 1000 * (count - n)];
    const labels = { half: String(n % 2), step: String(n >> 8) };
    const identity = {
      id,
      task: `task-${(n >> 3) % 5000}`,
      group: `group-${n >> 3}`,
      labels,
      submitted_at: new Date(at).toISOString(),
      request_sha256: null,
    };
    const error = n % 20 === 0 ? { kind: 'policy_server' as const, message: 'HTTP 500' } : undefined;
    const result = resultOf(identity, { verdict: zeroVerdict('', {}), error, timings: {}, retries: [] }, at);
    mkdirSync(join(dir, id), { recursive: true });
    writeFileSync(join(dir, id, 'result.json'), JSON.stringify(result));
    if (n % 1000 === 0) await breathe();
  }
}

async function secondsFor({ deployment, signal }: Rig, path: string): Promise<number> {
  return timed(async () => {
    const response = await fetch(`${deployment.gateway.ready.url}/${path}`, { signal });
    const text = await response.text();
    if (!response.ok) throw new Error(`${path} answered ${response.status}: ${text}`);
  });
}

/** Alternates runs of trials with and without a page that polls as the overview does. */
async function slowdown(rig: Rig): Promise<number> {
  const task = await rig.addTask(1);
  const seconds: [number[], number[]] = [[], []];
  for (const isOpen of [0, 1, 1, 0, 0, 1] as const) {
    const closed = new AbortController();
    const poll = async (): Promise<void> => {
      do await secondsFor(rig, 'ui/api/overview');
      while (await sleep(2000, true, { signal: closed.signal }).catch(() => false));
    };
    const polling = isOpen ? poll() : undefined;
    seconds[isOpen].push((await rig.ours(task, 8, { turns: 100 }).finally(() => closed.abort())).seconds);
    await polling;
  }
  return median(seconds[1]) / median(seconds[0]);
}

export const listing: Measure = async ({ signal }) => {
  const rows: Row[] = [];
  const ms: number[][] = [];
  for (const size of SIZES)
    await Rig.with({ slots: 8, signal }, async (rig) => {
      await fill(rig.deployment.trialsDir, size);
      rows.push(
        noted(
          `Indexing ${figure(size)} trials, once`,
          `${figure(await secondsFor(rig, 'v1/trials?limit=1'), 2)} s`,
        ),
      );
      const medians = [];
      for (const path of Object.values(PAGES)) {
        const times = [];
        for (let look = 0; look < LOOKS; look++) times.push(await secondsFor(rig, path));
        medians.push(1000 * median(times));
      }
      ms.push(medians);
      if (size === SIZES[0]) return;
      rows.push(
        noted(
          `The training charts of all ${figure(size)}`,
          `${figure(await secondsFor(rig, 'ui/api/steps'), 2)} s`,
        ),
      );
      rows.push(
        noted(
          'Wall time of 8 trials × 100 turns with the overview open, against without',
          `${figure(await slowdown(rig))} ×`,
        ),
      );
    });
  const ratios = Object.keys(PAGES).map((name, at) => {
    const [small = NaN, large = NaN] = ms.map((medians) => medians[at]);
    return atMost(
      `${name}: ${figure(large, 2)} ms at 200,000 trials against ${figure(small, 2)} ms at 2,000`,
      ' ×',
      large / small,
      2,
    );
  });
  return [...ratios, ...rows];
};
