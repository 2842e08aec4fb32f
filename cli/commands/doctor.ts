import { Examination } from '../../activities/sandbox/kubernetes/examination';
import { createProvider, sandboxNames } from '../../activities/sandbox/providers';
import { checkTools } from '../../activities/tools/toolset';
import { deadlines, DEFAULT_AGENT_TIMEOUT_SEC } from '../../core/deadlines';
import { InputError } from '../../core/errors';
import { AGENT_DEFAULTS } from '../../core/request';
import { findTemporalBinary } from '../../temporal/binary';
import { freeDiskMb } from '../../workers/host/admission';
import { withTrials } from '../session';
import { readSettings, type Settings } from '../options/settings';
import { number, table } from '../../reports/text';

function hierarchy({ timeouts: server, pool }: Settings): string[][] {
  const limits = deadlines({ request: {}, server, submitted_at: 0 });
  const command_timeout_sec = pool.agent_config?.command_timeout_sec ?? AGENT_DEFAULTS.command_timeout_sec;
  const row = (name: string, ms: number, note: string): string[] => [name, `${number(ms / 1000)} s`, note];
  const source =
    server.agent_timeout_sec === undefined
      ? `the request's, else the task's, else ${DEFAULT_AGENT_TIMEOUT_SEC} s`
      : '--agent-timeout; a request may ask for less';
  const slackMs = limits.agent_cutoff_at - limits.agent_ms;
  const queueing =
    slackMs > 0
      ? `queue and build may take ${number(slackMs / 1000)} s before this bites`
      : 'BELOW the agent timeout: an agent that reaches it fails';
  return [
    row(
      'command timeout',
      1000 * command_timeout_sec,
      "unless the request sets one; never past the agent's time",
    ),
    row('agent timeout', limits.agent_ms, source),
    row('agent cutoff', limits.agent_cutoff_at, `from submission; ${queueing}`),
    row('trial deadline', limits.deadline_at, 'from submission; only cleanup runs after it'),
    row(
      'client backstop',
      limits.deadline_at + limits.cleanup_ms,
      'AGENT_TRIAL_TIMEOUT; "trialflow run" has none',
    ),
    row('host grace', limits.host_grace_ms, '--host-grace; then a trial whose host has gone is host_lost'),
  ];
}

function temporalStatus(settings: Settings): Promise<string> {
  return withTrials(settings, async ({ client }, { identity, uiUrl }) => {
    const { serverVersion } = await client.workflowService.getSystemInfo({});
    return `${serverVersion}, ${uiUrl === undefined ? `at ${identity}` : `embedded, from ${findTemporalBinary()}`}`;
  });
}

async function diskStatus(path: string, { minFreeDiskMb }: Settings): Promise<string> {
  const free = await freeDiskMb(path);
  if (free < minFreeDiskMb)
    throw new InputError(
      `${path} has ${free} MB free, and no trial is admitted under ${minFreeDiskMb}. Free some, or lower --min-free-disk-mb.`,
    );
  return `${free} MB free`;
}

/** Admission looks at the disk of the sandboxes too, which may be another than the data directory's. */
async function sandboxStatus(name: string, settings: Settings): Promise<string> {
  // The kubeconfig's cluster may be one that has nothing to do with trialflow.
  if (name === 'kubernetes' && name !== settings.pool.sandbox)
    throw new InputError('It is checked only with --sandbox kubernetes.');
  const provider = createProvider(name, settings);
  const status = await provider.check();
  const storage = await provider.storagePath();
  return storage === undefined ? status : `${status}, ${await diskStatus(storage, settings)}`;
}

interface Check {
  name: string;
  needed: boolean;
  run: () => Promise<string>;
}

async function rowsOf(checks: Check[]): Promise<string[][]> {
  const rows: string[][] = [];
  for (const { name, needed, run } of checks) {
    try {
      rows.push(['ok', name, await run()]);
    } catch (error) {
      if (!(error instanceof InputError)) throw error;
      rows.push([needed ? 'PROBLEM' : 'unavailable', name, error.message]);
    }
  }
  return rows;
}

function examineCluster(settings: Settings): Promise<string[][]> {
  const examination = new Examination(settings);
  const checks = Object.entries(examination.checks).map(([name, run]) => ({
    name: `cluster: ${name}`,
    needed: true,
    run,
  }));
  return rowsOf(checks).finally(() => examination.close());
}

export async function main(_args: string[], flags: unknown): Promise<number> {
  const settings = readSettings(flags, { waiting: true });
  createProvider(settings.pool.sandbox, settings);
  const { dataDir, hostId } = settings;
  const checks = [
    {
      name: 'data directory',
      needed: true,
      run: async () => `${dataDir}, host ${hostId}, ${await diskStatus(dataDir, settings)}`,
    },
    { name: 'Temporal', needed: true, run: () => temporalStatus(settings) },
    { name: 'tools', needed: true, run: async () => (await checkTools(settings.pool)).join(', ') },
    ...sandboxNames().map((name) => ({
      name: `sandbox ${name}`,
      needed: name === settings.pool.sandbox,
      run: () => sandboxStatus(name, settings),
    })),
  ];
  const rows = await rowsOf(checks);
  if (rows.some(([verdict, name]) => verdict === 'ok' && name === 'sandbox kubernetes'))
    rows.push(...(await examineCluster(settings)));
  console.log(`${table(rows)}\n\nDeadlines\n${table(hierarchy(settings))}`);
  return rows.some(([verdict]) => verdict === 'PROBLEM') ? 1 : 0;
}
