/** What a program's call costs through the relay, beyond the same call made straight to the policy. */
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { sh } from '../../activities/sandbox/shell';
import { logIn } from '../../core/turns';
import { atMost, figure, median, noted, type Measure } from './measure';
import { exec, Rig } from './rig';

const CLIENT = join(__dirname, 'relay_client.py');
const [CALLS, ROUNDS] = [60, 3];

async function measure(
  rig: Rig,
  task: string,
  bytes: number,
): Promise<{ addedMs: number; memoryMb: number }> {
  const rounds: [number, number][] = [];
  for (let round = 0; round < ROUNDS; round++) {
    const command = sh`python3 -c ${readFileSync(CLIENT, 'utf8')} ${bytes} ${CALLS}`;
    const agent = { name: 'program', command };
    const { id } = await rig.run(rig.requestFor(task, rig.policy.add({ turns: Infinity }), { agent }));
    const [relayedMs = NaN, memoryMb = NaN] = logIn(await rig.api.entries(id))
      .split(' ')
      .map(Number);
    const env = {
      PATH: process.env.PATH,
      OPENAI_BASE_URL: rig.policy.add({ turns: Infinity }),
      OPENAI_API_KEY: 'none',
    };
    const { stdout } = await exec('python3', [CLIENT, String(bytes), String(CALLS)], { env });
    rounds.push([relayedMs - parseFloat(stdout), memoryMb]);
  }
  return { addedMs: median(rounds.map(([ms]) => ms)), memoryMb: median(rounds.map(([, mb]) => mb)) };
}

export const relay: Measure = ({ signal }) =>
  Rig.with({ slots: 1, signal }, async (rig) => {
    const task = await rig.addTask(1);
    const [usual, large] = [await measure(rig, task, 100_000), await measure(rig, task, 1_000_000)];
    return [
      atMost("Time that the relay adds to a program's call of 100 kB", ' ms', usual.addedMs, 10),
      atMost('That time for 1 MB against 100 kB', ' ×', large.addedMs / usual.addedMs, 10),
      noted(
        "The relay's own memory in each sandbox, at 100 kB and at 1 MB",
        `${figure(usual.memoryMb, 2)} and ${figure(large.memoryMb, 2)} MB`,
      ),
    ];
  });
