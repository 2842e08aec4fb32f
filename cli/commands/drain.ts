import { rm, writeFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { Leases } from '../../activities/state/leases';
import { plural } from '../../reports/text';
import { drainFile, moveFile } from '../../workers/host/admission';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';

const drainSchema = z.object({
  wait: z.boolean(),
  undo: z.boolean().default(false),
  move: z.boolean().default(false),
});

export async function main(_args: string[], flags: unknown): Promise<number> {
  const { wait, undo, move } = parseFlags(drainSchema, flags);
  const { dataDir, hostId } = readSettings(flags, { waiting: false });
  await rm(moveFile(dataDir), { force: true });
  if (undo) {
    await rm(drainFile(dataDir), { force: true });
    console.log(`Host ${hostId} takes trials again.`);
    return 0;
  }
  await writeFile(drainFile(dataDir), '');
  if (move) await writeFile(moveFile(dataDir), '');
  const leases = new Leases(dataDir);
  console.log(`Host ${hostId} takes no more trials. It holds ${leases.used}.`);
  const staying = leases.all().filter(({ data }) => !data.spec.checkpoints || data.pool.batch).length;
  if (move && staying > 0)
    console.log(
      `It will finish the ${plural(staying, 'trial')} without checkpoints, or of its own "trialflow run".`,
    );
  if (!wait) return 0;
  // The first pause lets in a trial that was being admitted at this very moment.
  do await sleep(500);
  while (leases.used > 0);
  console.log('It is drained, and its worker can be stopped.');
  return 0;
}
