/** Four trials that get nowhere, each in its own way. */
import type { Deployment } from './deployment';
import { stall, startPolicy, SUBMIT } from './policy';
import { eventually } from './processes';

export const DOING = { hung: 'sampling', failing: 'retrying', held: 'paused', asleep: 'command' };

export async function startStuck(deployment: Deployment, words: string) {
  const policy = await startPolicy(({ body: { model }, turn }) => {
    if (turn === 0) return 'echo hello | tee hello.txt';
    return (
      { hung: stall(), failing: { status: 500, body: words }, asleep: `sleep 500 # ${words}` }[model] ??
      SUBMIT
    );
  });
  await deployment.http('POST', '/v1/pause', { labels: { kind: 'held' } });
  for (const id of Object.keys(DOING))
    await deployment.submit(id, {
      agent: { command_timeout_sec: 600 },
      policy: {
        ...policy.spec,
        model: id,
        retry_sec: 600,
        sampling: { temperature: 0.7, hf_token: 'hush' },
      },
      labels: { kind: id, step: 3 },
    });
  for (const [id, doing] of Object.entries(DOING))
    await eventually(`${id} to be ${doing}`, async () => {
      const { progress } = await deployment.get(id);
      return progress?.doing === doing && progress.turn === Number(id !== 'held');
    });
  return policy;
}
