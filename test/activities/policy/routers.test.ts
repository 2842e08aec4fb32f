/** The real routers, in front of a scripted engine. */
import { afterAll, expect, test } from '@jest/globals';
import { spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { freePort } from '../../../temporal/dev-server';
import { SUBMIT } from '../../support/policy';
import { eventually } from '../../support/processes';
import { skipping } from '../../support/skip';
import { startEngine } from './mocks/engine';
import { sglang } from './mocks/sglang';
import { vllm } from './mocks/vllm';
import { calling, decode, HELLO, useRig } from './rig';

const python = process.env.TRIALFLOW_TEST_ROUTER_PYTHON;

skipping(python ? undefined : 'TRIALFLOW_TEST_ROUTER_PYTHON names no Python with the routers').describe(
  'behind',
  () => {
    const { deployment } = useRig();
    const stops = [];
    afterAll(() => stops.forEach((stop) => stop()));

    async function routed(name, dialect, options = {}) {
      const script = ({ prompt }) => calling(decode(prompt).includes(HELLO) ? SUBMIT : HELLO, { version: 7 });
      const engine = await startEngine(dialect, script, options);
      const [port, metrics] = [await freePort(), await freePort()];
      const args = `-m ${name}.launch_router --host 127.0.0.1 --port ${port} --prometheus-host 127.0.0.1
      --prometheus-port ${metrics} --worker-urls ${engine.spec.base_url}`;
      const router = spawn(python, args.split(/\s+/), { stdio: 'ignore' });
      stops.push(engine.close, () => router.kill('SIGKILL'));
      const base_url = `http://127.0.0.1:${port}`;
      await eventually('the router', () =>
        fetch(`${base_url}/readiness`).then(
          ({ ok }) => ok,
          () => false,
        ),
      );
      engine.refusals.length = 0;
      const run = (policy = {}) =>
        deployment.run(randomUUID(), {
          policy: { ...engine.spec, base_url, tokenizer: 'chatml', ...policy },
        });
      return { engine, run };
    }

    test.each([
      // It hides the length. Ten refusals open its circuit breaker.
      ['sglang_router', sglang, 9],
      ['vllm_router', vllm, 0],
    ])(
      '%s, 32 trials on 16 slots share what they learn of the context, and none retries',
      async (name, dialect, refusals) => {
        const { engine, run } = await routed(name, dialect, { contextLength: 4000 });
        const results = await Promise.all(Array.from({ length: 32 }, () => run()));
        for (const result of results)
          expect(result).toMatchObject({ reward: 1, retries: [], weight_versions: { min: '7', max: '7' } });
        expect(engine.refusals.length).toBeLessThanOrEqual(refusals);
      },
    );

    test('sglang_router, a model name that can be no LoRA is taken for a label', async () => {
      const { engine, run } = await routed('sglang_router', sglang, { contextLength: 4000 });
      const results = await Promise.all(Array.from({ length: 12 }, () => run({ model: 'a label' })));
      for (const result of results) expect(result).toMatchObject({ reward: 1, retries: [] });
      expect(engine.refusals.length).toBeLessThan(10);
    });

    test.each(['sglang_router', 'vllm_router'])(
      '%s, a LoRA is named, and lost routing names the router',
      async (name) => {
        const { engine, run } = await routed(name, sglang, {
          experts: { layers: 2, top_k: 4 },
          adapters: ['tuned'],
        });
        const { error } = await run({ model: 'tuned' });
        expect(engine.calls[0].body.lora_path).toBe('tuned');
        expect(error).toMatchObject({
          kind: 'policy_server',
          message: expect.stringContaining(name.replace('_', '-')),
        });
      },
    );
  },
);
