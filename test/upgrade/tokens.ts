/** A token policy that plays commands, and what its trial's tokens and routing must then be. */
import { join } from 'node:path';
import { routingRows, startEngine } from '../activities/policy/mocks/engine';
import { sglang } from '../activities/policy/mocks/sglang';
import { writeTokenizer } from '../activities/policy/tokens/fixture';
import { stall } from '../support/policy';
import { tempDir } from '../support/tasks';

const OPTIONS = { experts: { layers: 1, top_k: 3 } };

/** After the last command it answers no more. `flags` are for the workers. */
export async function startTokenPolicy(commands: string[]) {
  const dir = tempDir();
  const { encode } = writeTokenizer(join(dir, 'chatml'), 'chatml');
  const replies = commands.map((command) => encode(`\`\`\`bash\n${command}\n\`\`\`<|im_end|>`));
  const engine = await startEngine(
    sglang,
    (_, index) => (replies[index] ? { ids: replies[index] } : stall()),
    OPTIONS,
  );
  return {
    ...engine,
    flags: ['--tokenizers-dir', dir],
    request: {
      agent: { actions: 'text', command_timeout_sec: 600 },
      policy: { ...engine.spec, tokenizer: 'chatml' },
    },
  };
}

/** The values of `routed_experts.npy`, a byte each, for a sequence of this length. */
export const routingOf = (tokens: number) =>
  Buffer.from(Uint8Array.from(routingRows(0, tokens - 1, 1, OPTIONS)));

export const npyValues = (file: Buffer) => file.subarray(10 + file.readUInt16LE(8));

export const download = async (url: string) => Buffer.from(await (await fetch(url)).arrayBuffer());
