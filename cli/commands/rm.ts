import { createInterface } from 'node:readline/promises';
import pLimit from 'p-limit';
import { z } from 'zod';
import { describe } from '../../client/describe';
import { NotFoundError } from '../../client/errors';
import type { Trials } from '../../client/trials';
import { InputError } from '../../core/errors';
import { parseTrialId } from '../../core/request';
import { sum } from '../../core/scoreboard';
import { megabytes, plural } from '../../reports/text';
import { removeWithCheckpoints } from '../../store/checkpoints';
import { drawId, lastDraw, nextDrawId, readRun } from '../../store/runs';
import { FILE, readGroup } from '../../store/store';
import { TrialIndex } from '../../store/trial-index';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';
import { withTrials } from '../session';

const few = pLimit(16);

/** The trials under a name. Throws if it is unknown or unfinished. */
async function trialsOf({ store, client }: Trials, name: string): Promise<string[]> {
  const assertEnded = async (id: string): Promise<void> => {
    if ((await describe(client, id))?.status.name === 'RUNNING' && !(await store.has(id, FILE.result)))
      throw new InputError(`"${id}" has not finished. Wait for it, or cancel it first.`);
  };
  const run = await readRun(store, name);
  const drawsOf = async (sample: string): Promise<string[]> => {
    const { draws, result } = await lastDraw(store, sample, () => undefined);
    if (result?.status !== 'scored') await assertEnded(drawId(sample, draws));
    return Array.from({ length: draws }, (_, draw) => drawId(sample, draw));
  };
  if (run)
    return (
      await Promise.all([...run.samples, ...(run.dropped ?? [])].map((sample) => few(() => drawsOf(sample))))
    ).flat();
  const group = await readGroup(store, name);
  if (group) return group.members.map(({ id }) => id);
  await assertEnded(name);
  // A run finds a sample's draws by counting up.
  const next = nextDrawId(name);
  if (await store.has(next, FILE.result))
    throw new InputError(`"${name}" was drawn again as "${next}". Delete that first, or their run.`);
  if (await store.has(name, FILE.result)) return [name];
  throw new NotFoundError(`${store.location} has no run, group or trial "${name}".`);
}

async function confirmed(question: string): Promise<boolean> {
  const lines = createInterface({ input: process.stdin });
  process.stderr.write(`${question} [y/N] `);
  for await (const line of lines) return /^y(es)?$/i.test(line.trim());
  throw new InputError('Nothing was deleted, since nobody answered. Add --yes to delete without asking.');
}

export function main(args: string[], flags: unknown): Promise<number> {
  const { yes } = parseFlags(z.object({ yes: z.boolean().default(false) }), flags);
  const [settings, names] = [readSettings(flags, { waiting: false }), args.map(parseTrialId)];
  return withTrials(settings, async (trials) => {
    const { store, client } = trials;
    const members = new Set<string>();
    for (const name of names) for (const id of await trialsOf(trials, name)) members.add(id);
    // A run's own record goes last, so that a command which is cut short can be repeated.
    const stages = [[...members].reverse(), names.filter((name) => !members.has(name))];
    const files = await Promise.all(stages.flat().map((id) => few(() => store.files(id))));
    const what = `${plural(members.size, 'trial')} (${megabytes(sum(files.flat().map(({ bytes }) => bytes)))})`;
    if (!yes && !(await confirmed(`Delete ${names.join(', ')}, with ${what}, from ${store.location}?`))) {
      console.log('Nothing was deleted.');
      return 1;
    }
    let freed = 0;
    const remove = async (workflowId: string): Promise<void> => {
      // Or Temporal would still answer for it.
      if (await describe(client, workflowId))
        await client.workflowService.deleteWorkflowExecution({
          namespace: client.options.namespace,
          workflowExecution: { workflowId },
        });
      const bytes = await removeWithCheckpoints(store, workflowId);
      freed += bytes;
    };
    for (const ids of stages) await Promise.all(ids.map((id) => few(() => remove(id))));
    await new TrialIndex(store, settings.dataDir, () => undefined).read(stages.flat());
    console.log(
      `Deleted ${what}${freed > 0 ? `, and ${megabytes(freed)} of checkpoints that no fork uses` : ''}. "trialflow gc" frees the tasks and images that nothing uses.`,
    );
    return 0;
  });
}
