import { assertReachable, keyFor } from '../../activities/policy/http';
import { digestOf } from '../../core/digest';
import { InputError } from '../../core/errors';
import { withoutLaterDefaults } from '../../core/identity';
import { parseTrialId, type TrialSpec } from '../../core/request';
import { withOwnSeed } from '../../core/sample';
import { valueLines } from '../../reports/text';
import { inheritanceOf } from '../../store/forks';
import { openStore } from '../../store/open';
import { readRequest, specIn } from '../../store/requests';
import type { Store } from '../../store/store';
import { variable } from '../../system/variable';
import { runBatch } from '../batch/batch';
import { GatewayRunner } from '../batch/gateway-runner';
import { newRun } from '../batch/plan';
import { parseFlags } from '../options/flag-values';
import { forkOfFrom, forkSchema, forkSpecFrom, type ForkFlags } from '../options/fork-flags';
import { refuseHostFlags } from '../options/run-flags';
import { readSettings, type Settings } from '../options/settings';
import { checkHost, useEndpoint } from '../with-worker';

const MAX_FORKS = 10_000;

async function parentOf(id: string, store: Store, gateway: GatewayRunner | undefined): Promise<TrialSpec> {
  const stored = await (gateway ? gateway.requestOf(id) : readRequest(store, id));
  if (!stored)
    throw new InputError(
      `${store.location} has no trial "${id}" to fork. For one that ran on a deployment, give --url.`,
    );
  if ('n' in stored.request)
    throw new InputError(`"${id}" is a group. Fork one of its trials, such as "${id}.0".`);
  return specIn(stored, id);
}

/** Whoever ran the parent chose its endpoint, so that gets the user's key only if the user names it. */
async function checkEndpoint(
  { policy }: TrialSpec,
  { baseUrl }: ForkFlags,
  settings: Settings,
): Promise<void> {
  if (baseUrl !== undefined) return useEndpoint(baseUrl, settings);
  if (!policy) return;
  await assertReachable(policy.base_url);
  if (
    variable('OPENAI_API_KEY') !== undefined &&
    keyFor(policy.base_url, settings.pool.policy_keys) === undefined
  )
    console.error(
      `OPENAI_API_KEY is not sent to the parent's endpoint. To send it, add --base-url ${policy.base_url}`,
    );
}

export async function main([id]: string[], commandFlags: unknown): Promise<number> {
  const flags = parseFlags(forkSchema, commandFlags, '-n');
  const fork = forkOfFrom(flags, parseTrialId(id));
  if (flags.samples > MAX_FORKS) throw new InputError(`That is more than ${MAX_FORKS} forks. Lower -n.`);
  if (flags.url !== undefined) refuseHostFlags(commandFlags);
  const settings = readSettings(commandFlags, { waiting: false });
  const store = await openStore(settings.trialsDir);
  const name = flags.name ?? newRun().name;
  const gateway = flags.url === undefined ? undefined : new GatewayRunner(flags.url, name, store);
  const spec = forkSpecFrom(flags, fork, await parentOf(fork.trial, store, gateway));

  // A deployment checks the turn itself.
  const pinned = gateway ? undefined : (await inheritanceOf(store, spec, fork)).ground?.task;
  if (!gateway) {
    await checkHost(settings);
    await checkEndpoint(spec, flags, settings);
  }
  const jobs = Array.from({ length: flags.samples }, (_, index) => ({
    taskDir: pinned?.dir ?? spec.task,
    pinned,
    spec: withOwnSeed(spec, index),
  }));
  const settings_sha256 = digestOf([withoutLaterDefaults(spec), flags.url ?? settings.pool.sandbox]);
  const { results, exitCode } = await runBatch(
    jobs,
    settings,
    flags.json,
    { name, settings_sha256 },
    flags.url,
  );
  for (const line of valueLines(results)) (flags.json ? console.error : console.log)(line);
  return exitCode;
}
