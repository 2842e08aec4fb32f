/** The pools of `trialflow run`. Each is noted in the data directory, so that the next worker can finish what a killed command left. */
import type { Client } from '@temporalio/client';
import { randomUUID } from 'node:crypto';
import { mkdir, rm } from 'node:fs/promises';
import { join } from 'node:path';
import { z } from 'zod';
import type { Host } from '../../activities';
import { readRegistry } from '../../activities/tools/registry';
import { digestOf } from '../../core/digest';
import { poolSchema, type Pool } from '../../core/pool';
import { listDir, readIntact, writeAtomic } from '../../system/files';
import { isAlive, processStampSchema, stampOf } from '../../system/processes';
import type { HostSettings } from './settings';

const recordSchema = z.object({
  version: z.literal(1),
  pool: poolSchema,
  temporal: z.string(),
  owner: processStampSchema,
});

/** Commands with the same settings share a queue. No other worker can be handed a trial that it would run differently. */
export function batchPool({ hostId, pool, imagesDir, pidsLimit }: HostSettings & { pool: Pool }): Pool {
  const { task_queue, batch, ...settings } = pool;
  const tools = [...readRegistry(settings.tools_file)];
  return {
    ...settings,
    task_queue: `trialflow-run-${hostId}-${digestOf([settings, tools, imagesDir, pidsLimit]).slice(0, 8)}`,
    batch: true,
  };
}

/** Each command has a record of its own, because several may share a pool. */
export async function notePool(dataDir: string, host: Host, pool: Pool): Promise<void> {
  await mkdir(join(dataDir, 'pools'), { recursive: true });
  const record: z.output<typeof recordSchema> = {
    version: 1,
    pool,
    temporal: host.temporal,
    owner: stampOf(process.pid),
  };
  await writeAtomic(join(dataDir, 'pools', `${pool.task_queue}@${randomUUID()}`), JSON.stringify(record));
}

/** The pools whose commands have all gone and left trials unfinished. */
export async function abandonedPools(dataDir: string, host: Host, client: Client): Promise<Pool[]> {
  const records = listDir(join(dataDir, 'pools')).flatMap((name) => {
    const file = join(dataDir, 'pools', name);
    const record = readIntact(file, recordSchema);
    return record?.temporal === host.temporal ? [{ ...record, file }] : [];
  });
  const pools: Pool[] = [];
  for (const [queue, pool] of new Map(records.map((record) => [record.pool.task_queue, record.pool]))) {
    const sharing = records.filter((record) => record.pool.task_queue === queue);
    // A living command serves the whole pool, and has its keys and variables.
    const living = sharing.filter((record) => isAlive(record.owner));
    if (living.length === 0 && (await hasUnfinishedTrials(queue, host, client))) pools.push(pool);
    else for (const record of sharing) if (!living.includes(record)) await rm(record.file, { force: true });
  }
  return pools;
}

async function hasUnfinishedTrials(queue: string, host: Host, client: Client): Promise<boolean> {
  if (host.leases.all().some((lease) => lease.data.pool.task_queue === queue)) return true;
  return (await client.workflow.count(`TaskQueue = '${queue}' AND ExecutionStatus = 'Running'`)).count > 0;
}
