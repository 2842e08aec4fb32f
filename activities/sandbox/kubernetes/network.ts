/** A cluster may accept a NetworkPolicy and ignore it, so each sandbox without a network is tested before anything is put in it. */
import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { TrialError } from '../../../core/errors';
import type { Sandbox } from '../sandbox';
import { bundledScript } from '../shell';

const SILENCE_MS = 3000;
/** Some network plug-ins apply a policy a moment after the pod has started. */
const SETTLING_MS = 5000;

/** The cluster's services that answer a sandbox. */
export async function reachedFrom(sandbox: Sandbox, signal: AbortSignal): Promise<string[]> {
  const { output } = await sandbox.run({
    id: randomUUID(),
    script: bundledScript('sandbox/kubernetes/probe-network.sh'),
    env: { BASH_ENV: '' },
    cwd: '/',
    user: sandbox.admin,
    timeoutMs: SILENCE_MS,
    signal,
  });
  return output.split('\n').filter(Boolean).sort();
}

export async function assertCutOff(sandbox: Sandbox, signal: AbortSignal): Promise<void> {
  for (const giveUpAt = Date.now() + SETTLING_MS; ; await sleep(500, undefined, { signal })) {
    const reached = await reachedFrom(sandbox, signal);
    if (reached.length === 0) return;
    if (Date.now() > giveUpAt)
      throw new TrialError(
        'task',
        `This cluster cannot turn a sandbox's network off: its pod still reaches ${reached.join(' and ')}. ` +
          'Either let an init container, and not the sandbox, have NET_ADMIN, in an image with ip, perl or python3, or have the network plug-in ' +
          'enforce a NetworkPolicy that denies everything to pods with the label trialflow.network=none.',
      );
  }
}
