import { Connection } from '@temporalio/client';
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { closeSync, openSync } from 'node:fs';
import { createServer, type AddressInfo } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { z } from 'zod';
import { InputError } from '../core/errors';
import { readText } from '../system/files';
import { isAlive, processStampSchema, stampOf } from '../system/processes';

export const LOOPBACK = '127.0.0.1';
const START_TIMEOUT_MS = 60_000;
const STOP_TIMEOUT_MS = 3000;

/** The defaults put a floor of 100 ms under every phase. */
const DYNAMIC_CONFIG = {
  'history.transferProcessorMaxPollRPS': 1000,
  'system.enableActivityEagerExecution': true,
  'matching.numTaskqueueReadPartitions': 1,
  'matching.numTaskqueueWritePartitions': 1,
  'matching.enableFairness': true,
};
const PRAGMAS = ['journal_mode=WAL', 'synchronous=NORMAL'];

export const devServerSchema = z.object({
  version: z.literal(1),
  process: processStampSchema,
  port: z.int(),
  ui_port: z.int(),
});
export type DevServer = z.output<typeof devServerSchema>;

/** `wanted` if it is free, else any free port. */
export async function freePort(wanted = 0): Promise<number> {
  const probe = createServer().listen(wanted, LOOPBACK);
  try {
    await once(probe, 'listening');
  } catch (error) {
    if (wanted === 0) throw error;
    return freePort();
  }
  const { port } = probe.address() as AddressInfo;
  await once(probe.close(), 'close');
  return port;
}

/**
 * Starts the server in a session of its own: it must outlast this process's Ctrl-C, and may outlast the process.
 * It waits for `record`, and ends if that fails or this process dies first. Nobody could find it otherwise.
 */
export async function spawnDevServer(
  binary: string,
  dir: string,
  port: number,
  uiPort: number,
  record?: (server: DevServer) => Promise<void>,
): Promise<DevServer> {
  const args = [
    ...['server', 'start-dev', '--ip', LOOPBACK, '--port', String(port), '--ui-port', String(uiPort)],
    ...['--db-filename', join(dir, 'temporal.db'), '--log-level', 'error'],
    ...PRAGMAS.flatMap((pragma) => ['--sqlite-pragma', pragma]),
    ...Object.entries(DYNAMIC_CONFIG).flatMap(([key, value]) => [
      '--dynamic-config-value',
      `${key}=${String(value)}`,
    ]),
  ];
  const log = openSync(join(dir, 'server.log'), 'w');
  // Go's default collects so often that it takes a tenth of the server's time.
  const env = { GOGC: '300', ...process.env };
  const child = spawn('/bin/sh', ['-c', 'read -r _ && exec "$0" "$@" </dev/null', binary, ...args], {
    cwd: dir,
    env,
    detached: true,
    stdio: ['pipe', log, log],
  });
  closeSync(log);
  await once(child, 'spawn');
  child.unref();
  const server: DevServer = { version: 1, process: stampOf(child.pid ?? 0), port, ui_port: uiPort };
  // If it has been killed, `awaitReady` says so.
  const go = child.stdin?.on('error', () => undefined);
  try {
    await record?.(server);
    go?.write('\n');
    return server;
  } finally {
    go?.end();
  }
}

/** gRPC would send even a loopback connection through `https_proxy`. */
export const NO_PROXY = { 'grpc.enable_http_proxy': 0 };

async function answers(port: number): Promise<boolean> {
  const connection = Connection.lazy({
    address: `${LOOPBACK}:${port}`,
    interceptors: [],
    channelArgs: NO_PROXY,
  });
  try {
    await connection.withDeadline(Date.now() + 1000, () =>
      connection.workflowService.describeNamespace({ namespace: 'default' }),
    );
    return true;
  } catch {
    return false;
  } finally {
    await connection.close();
  }
}

export async function awaitReady(server: DevServer, dir: string): Promise<void> {
  const giveUpAt = Date.now() + START_TIMEOUT_MS;
  while (isAlive(server.process) && Date.now() < giveUpAt) {
    if (await answers(server.port)) return;
    await sleep(50);
  }
  const log = join(dir, 'server.log');
  const said = readText(log)?.trim().split('\n').at(-1) ?? '';
  throw new InputError(
    `The embedded Temporal server did not start (${said || 'it printed nothing'}). See ${log}, or set TEMPORAL_ADDRESS.`,
  );
}

export async function stopDevServer(server: DevServer): Promise<void> {
  for (const signal of ['SIGTERM', 'SIGKILL']) {
    if (isAlive(server.process)) process.kill(server.process.pid, signal);
    for (let waitedMs = 0; waitedMs < STOP_TIMEOUT_MS && isAlive(server.process); waitedMs += 20)
      await sleep(20);
  }
}
