import { rm, writeFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { Leases } from '../../activities/state/leases';
import { drainFile } from '../../workers/host/admission';
import { parseFlags } from '../options/flag-values';
import { readSettings } from '../options/settings';

const drainSchema = z.object({ wait: z.boolean(), undo: z.boolean().default(false) });

export async function main(_args: string[], flags: unknown): Promise<number> {
  const { wait, undo } = parseFlags(drainSchema, flags);
  const { dataDir, hostId } = readSettings(flags, { waiting: false });
  if (undo) {
    await rm(drainFile(dataDir), { force: true });
    console.log(`Host ${hostId} takes trials again.`);
    return 0;
  }
  await writeFile(drainFile(dataDir), '');
  const leases = new Leases(dataDir);
  console.log(`Host ${hostId} takes no more trials. It holds ${leases.used}.`);
  if (!wait) return 0;
  // The first pause lets in a trial that was being admitted at this very moment.
  do await sleep(500);
  while (leases.used > 0);
  console.log('It is drained, and its worker can be stopped.');
  return 0;
}
