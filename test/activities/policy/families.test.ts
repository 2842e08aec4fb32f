/** Whole trials of the families whose calls have no `<tool_call>` tags. */
import { expect, test } from '@jest/globals';
import { join } from 'node:path';
import { SUBMIT } from '../../support/policy';
import { expectExact } from './exact';
import { sglang } from './mocks/sglang';
import { HELLO, sequenceOf, tokenizersDir, useRig } from './rig';
import { writeTokenizer } from './tokens/fixture';
import { WRITERS } from './tokens/writers';

const { trial } = useRig();

const ANALYSIS = '<|channel|>analysis<|message|>Not\n```bash\nrm hello.txt\n```<|end|>';
const COMMANDS = ['echo one', HELLO, SUBMIT];

async function run(family, reply: (command: string) => string, agent = {}) {
  const { encode, decode } = writeTokenizer(join(tokenizersDir, family), family);
  const script = COMMANDS.map((command) => ({ ids: encode(reply(command)) }));
  const finished = await trial(sglang, script, { policy: { tokenizer: family }, agent });
  expect(finished.result).toMatchObject({ status: 'scored', reward: 1, stop_reason: 'submitted' });
  expect(finished.commands).toEqual(COMMANDS);
  expectExact(finished);
  return decode(sequenceOf(finished.tokens));
}

test.each([
  ['llama', 'llama3', '', '<|eom_id|>', '<|start_header_id|>ipython'],
  ['harmony', 'harmony', ANALYSIS, '<|call|>', '<|start|>functions.bash to=assistant'],
  ['deepseek', 'deepseek_v3', '', '<｜end▁of▁sentence｜>', '<｜tool▁outputs▁begin｜>'],
  ['kimi', 'kimi_k2', '', '<|im_end|>', '<|im_middle|>Return of functions.bash:0'],
])('%s calls tools for three turns, with exact tokens', async (family, format, thought, stop, answer) => {
  const text = await run(family, (command) => thought + WRITERS[format]({ command }) + stop);
  expect(text.split(stop + answer)).toHaveLength(COMMANDS.length);
});

test("Harmony's text actions come from its final channel", async () => {
  const final = (command) =>
    `${ANALYSIS}<|start|>assistant<|channel|>final<|message|>\`\`\`bash\n${command}\n\`\`\`<|return|>`;
  const text = await run('harmony', final, { actions: 'text' });
  expect(text.split('<|return|><|start|>user')).toHaveLength(COMMANDS.length);
});
