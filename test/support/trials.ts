import { afterAll, beforeAll } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { entriesOf } from '../../core/trajectory';
import { Deployment, type DeploymentOptions } from './deployment';
import { startPolicy } from './policy';
import type { Files } from './tasks';

/** A verifier that runs `script` with `$logs` set to its log folder. */
export const verifier = (script: string) => ({
  'tests/test.sh': `#!/bin/bash\nlogs=\${TRIALFLOW_LOGS_DIR:-/logs}/verifier\n${script}\n`,
});

export const HELLO = 'echo hello >hello.txt';

/** One deployment for a whole test file, whose tests run their trials on it side by side. */
export function useDeployment(options: DeploymentOptions) {
  const deployment = new Deployment(options);
  beforeAll(() => deployment.start());
  afterAll(() => deployment.close());

  /** Runs a trial of a new task to its end. `script` is the policy, and the other options are laid over the request. */
  async function trial(
    script: Parameters<typeof startPolicy>[0],
    {
      files,
      policy: settings,
      ...request
    }: { files?: Files; policy?: object } & Record<string, unknown> = {},
  ) {
    const id = randomUUID();
    deployment.addTask(id, files);
    const policy = await startPolicy(script);
    const result = await deployment
      .run(id, { task: id, policy: { ...policy.spec, ...settings }, ...request })
      .finally(policy.close);
    const { entries = [] } = (await deployment.http('GET', `/v1/trials/${id}/trajectory`)).body;
    return {
      id,
      result,
      entries,
      calls: policy.calls,
      outputs: entriesOf(entries, 'command').map((entry) => entry.data.output),
      /** The conversation at the last call to the policy. */
      messages: policy.calls.at(-1)?.body.messages,
    };
  }

  return { deployment, trial };
}
