/** Trials of a scripted engine on a real deployment, with a ChatML template. */
import { afterAll, beforeAll } from '@jest/globals';
import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { entriesOf } from '../../../core/trajectory';
import { Deployment, type DeploymentOptions } from '../../support/deployment';
import { SUBMIT } from '../../support/policy';
import { tempDir } from '../../support/tasks';
import { writeTokenizer } from './tokens/fixture';
import { startEngine, type Dialect, type EngineOptions, type Sample, type Script } from './mocks/engine';

export const tokenizersDir = tempDir();
export const { encode, decode } = writeTokenizer(join(tokenizersDir, 'chatml'), 'chatml');

export const callText = (command: string) =>
  `<tool_call>\n${JSON.stringify({ name: 'bash', arguments: { command } })}\n</tool_call><|im_end|>`;
/** A whole reply that runs `command`. */
export const calling = (command: string, more: Partial<Sample> = {}) => ({
  ids: encode(callText(command)),
  ...more,
});
export const HELLO = 'echo hello >hello.txt';

export function gate() {
  let open: () => void;
  const opened = new Promise<void>((resolve) => (open = resolve));
  return { open, opened };
}

type Options = { engine?: EngineOptions; policy?: object } & Record<string, unknown>;

export function useRig(sandbox: DeploymentOptions['sandbox'] = 'local') {
  const deployment = new Deployment({
    sandbox,
    env: { TRIALFLOW_IMAGES_DIR: process.env.TRIALFLOW_IMAGES_DIR },
    flags: ['--tokenizers-dir', tokenizersDir, '--max-concurrent', '16'],
  });
  const engines = [];
  beforeAll(() => deployment.start());
  afterAll(async () => {
    engines.forEach((engine) => engine.close());
    await deployment.close();
  });

  /** `script` is the samples by call, after which it submits, or a function. Other options go into the request. */
  async function begin(dialect: Dialect, script: Sample[] | Script, options: Options = {}) {
    const { engine: engineOptions, policy, ...request } = options;
    const sampler = Array.isArray(script) ? (_, index) => script[index] ?? calling(SUBMIT) : script;
    const engine = await startEngine(dialect, sampler, engineOptions);
    engines.push(engine);
    const id = randomUUID();
    await deployment.submit(id, { policy: { ...engine.spec, tokenizer: 'chatml', ...policy }, ...request });

    async function finish() {
      const result = await deployment.result(id);
      const { body: tokens } = await deployment.http('GET', `/v1/trials/${id}/tokens`);
      const { entries = [] } = (await deployment.http('GET', `/v1/trials/${id}/trajectory`)).body;
      const commands = entriesOf(entries, 'command').map((entry) => entry.data.command);
      const { sequences } = (await deployment.http('GET', `/v1/trials/${id}/sequences`)).body;
      return { id, ...engine, result, tokens, sequences, entries, commands };
    }
    return { id, ...engine, finish };
  }

  const trial = async (...args: Parameters<typeof begin>) => (await begin(...args)).finish();

  /** Reads the file as numpy.load would. */
  async function routedExperts({ routed_experts }) {
    const file = Buffer.from(await (await fetch(deployment.url + routed_experts.url)).arrayBuffer());
    const start = 10 + file.readUInt16LE(8);
    const [, descr, shape] = /'descr': '(.+?)', 'fortran_order': False, 'shape': \((.+?)\)/.exec(
      file.toString('latin1', 10, start),
    );
    const Values = { '|u1': Uint8Array, '<i2': Int16Array, '<u2': Uint16Array, '<i4': Int32Array }[descr];
    const values = new Values(Uint8Array.prototype.slice.call(file, start).buffer);
    return { shape: shape.split(',').map(Number), values: Int32Array.from(values), bytes: file.length };
  }

  return { deployment, begin, trial, routedExperts };
}

export const sequenceOf = (tokens) => [...tokens.prompt_ids, ...tokens.response_ids];
export const repliesOf = (tokens) =>
  tokens.turn_spans.map(([start, end]) => tokens.response_ids.slice(start, end));
