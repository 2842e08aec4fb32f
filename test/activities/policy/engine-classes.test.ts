/** Our requests and our mocks, read by the classes of the real vLLM and SGLang. */
import { beforeAll, describe, expect, test } from '@jest/globals';
import { execFileSync } from 'node:child_process';
import { join } from 'node:path';
import { sglang } from '../../../activities/policy/engines/sglang';
import { vllm } from '../../../activities/policy/engines/vllm';
import { skipping } from '../../support/skip';
import { MODEL, routingRows } from './mocks/engine';
import { sglang as sglangMock, SAMPLING_KEYS } from './mocks/sglang';
import { vllm as vllmMock } from './mocks/vllm';

const python = process.env.TRIALFLOW_TEST_ENGINES_PYTHON;
const options = { experts: { layers: 2, top_k: 4 }, adapters: ['tuned'] };
const NEUTRAL = { temperature: 1, top_p: 1, min_p: 0, repetition_penalty: 1 };

skipping(python ? undefined : 'TRIALFLOW_TEST_ENGINES_PYTHON names no Python with vLLM and SGLang').describe(
  'the classes of',
  () =>
    describe.each([
      {
        name: 'vllm',
        engine: vllm,
        mock: vllmMock,
        plain: { ...NEUTRAL, presence_penalty: 0, frequency_penalty: 0 },
        full: {},
        wrong: [{ max_tokens: 0 }, { logprobs: -2 }],
        allowed: [],
      },
      {
        name: 'sglang',
        engine: sglang,
        mock: sglangMock,
        plain: { lora_path: null },
        full: { lora_path: 'tuned' },
        wrong: [{ top_k: 0 }, { seed: 1 }, { max_new_tokens: 1, min_new_tokens: 2 }].map(
          (sampling_params) => ({
            sampling_params,
          }),
        ),
        allowed: SAMPLING_KEYS.map((key) => ({ sampling_params: { [key]: key === 'n' ? 1 : null } })),
      },
    ])('$name', ({ name, engine, mock, plain, full, wrong, allowed }) => {
      const body = (more = {}) =>
        engine.body({
          ...{ spec: { model: MODEL }, sampling: {}, ids: [1, 2, 3], maxTokens: 50, stopIds: [9] },
          ...{ requestId: 'request', heldRows: 2, ...more },
        } as Parameters<typeof engine.body>[0]);
      const everything = body({
        spec: { model: MODEL, routed_experts: options.experts },
        sampling: { seed: 7, min_tokens: 5, top_k: 0, top_p: 0.9, temperature: 0.7, stop_token_ids: [8] },
        adapter: 'tuned',
      });
      const changed = (changes: object[]) => changes.map((change) => ({ ...body(), ...change }));
      let read;

      beforeAll(() => {
        const replies = (['stop', 'length', 'abort'] as const).map((finish) => {
          const routing = (offset: number) => routingRows(offset, 4, 1, options);
          return mock.write(
            everything,
            { ids: [4, 9], logprobs: [-1, -2], version: 1, finish, routing },
            options,
          );
        });
        const requests = [body(), everything, ...changed([...wrong, ...allowed])];
        const input = JSON.stringify({ requests, replies, pages: mock.pages(options) });
        const argv = [join(__dirname, 'engine_classes.py'), name];
        read = JSON.parse(execFileSync(python, argv, { input, encoding: 'utf8', stdio: 'pipe' }));
      });

      test('know every field of our requests, and read them as we mean them', () => {
        expect(read.requests.slice(0, 2)).toMatchObject([
          { unknown: [], max_tokens: 50, ...plain },
          { unknown: [], max_tokens: 50, min_tokens: 5, seed: 7, ...full },
        ]);
      });

      test('refuse what the mock refuses, and take what it takes', () => {
        for (const request of changed(wrong)) expect(() => mock.read(request, options)).toThrow();
        expect(read.requests.slice(2)).toMatchObject([
          ...wrong.map(() => ({ refused: expect.any(String) })),
          ...allowed.map(() => ({ unknown: [] })),
        ]);
      });

      test("know every field of the mock's answers", () => {
        expect(read.unknown).toEqual([]);
      });
    }),
);
