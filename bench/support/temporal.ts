/** A Temporal server of a benchmark's own, as an operator would use it. */
import { Client, Connection, WorkflowNotFoundError } from '@temporalio/client';
import { ensureTemporalBinary } from '../../temporal/binary';
import {
  awaitReady,
  freePort,
  LOOPBACK,
  spawnDevServer,
  stopDevServer,
  type DevServer,
} from '../../temporal/dev-server';

export async function startTemporal(dir: string, port?: number): Promise<DevServer> {
  const binary = await ensureTemporalBinary(console.error);
  const server = await spawnDevServer(binary, dir, port ?? (await freePort()), await freePort());
  await awaitReady(server, dir).catch(async (error: unknown) => {
    await stopDevServer(server);
    throw error;
  });
  return server;
}

export async function askTemporal<T>(
  server: DevServer | undefined,
  ask: (client: Client) => Promise<T>,
): Promise<T> {
  if (!server) throw new Error('Temporal is down');
  const connection = Connection.lazy({ address: `${LOOPBACK}:${server.port}`, interceptors: [] });
  try {
    return await connection.withDeadline(Date.now() + 10_000, () => ask(new Client({ connection })));
  } finally {
    await connection.close();
  }
}

/** As Temporal's UI does. False if the workflow is not running. Throws if Temporal does not answer. */
export async function terminate(server: DevServer | undefined, id: string): Promise<boolean> {
  try {
    await askTemporal(server, (client) => client.workflow.getHandle(id).terminate());
    return true;
  } catch (error) {
    if (error instanceof WorkflowNotFoundError) return false;
    throw error;
  }
}
