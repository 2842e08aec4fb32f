import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { byteAlphabet } from '../../../../activities/policy/tokens/tiktoken';

export type Family = keyof typeof FAMILIES;

const CHATML = String.raw`
{%- if tools %}
  {{- '<|im_start|>system\nTools:\n' }}
  {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
  {{- 'Call one as JSON in <tool_call></tool_call>.<|im_end|>\n' }}
{%- endif %}
{%- set seen = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if messages[loop.index0 - 1].role != 'tool' %}{{ '<|im_start|>user' }}{% endif %}
    {{- '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
    {%- if loop.last or messages[loop.index0 + 1].role != 'tool' %}{{ '<|im_end|>\n' }}{% endif %}
  {%- else %}
    {%- set forget = m.role == 'assistant' and loop.index0 < seen.user %}
    {{- '<|im_start|>' + m.role + '\n' + (m.content.split('</think>')[-1] if forget else m.content) }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>\n' }}{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% if enable_thinking %}{{ '<think>\n' }}{% endif %}{% endif %}`;

const GLM = String.raw`
{{- '[gMASK]<sop>' }}
{%- if tools %}{{ '<|system|>\nTools:\n' }}{{ tools | tojson }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if messages[loop.index0 - 1].role != 'tool' %}{{ '<|observation|>' }}{% endif %}
    {{- '\n<tool_response>\n' + m.content + '\n</tool_response>' }}
  {%- else %}
    {{- '<|' + m.role + '|>\n' + m.content }}
    {%- for call in m.tool_calls or [] %}
      {{- '<tool_call>' + call.function.name + '\n' }}
      {%- for key, value in call.function.arguments.items() %}
        {{- '<arg_key>' + key + '</arg_key>\n<arg_value>' }}{{ value }}{{ '</arg_value>\n' }}
      {%- endfor %}
      {{- '</tool_call>' }}
    {%- endfor %}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|assistant|>\n' }}{% endif %}`;

const LLAMA = String.raw`
{%- macro header(role) %}{{ '<|start_header_id|>' + role + '<|end_header_id|>\n\n' }}{% endmacro %}
{{- bos_token }}
{%- if tools %}{{ header('system') }}{{ tools | tojson(indent=2) }}{{ '<|eot_id|>' }}{% endif %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {{- header('ipython') }}{{ m.content | tojson }}{{ '<|eot_id|>' }}
  {%- elif m.tool_calls %}
    {%- if m.tool_calls | length > 1 %}{{ raise_exception('One call at a time') }}{% endif %}
    {%- set call = m.tool_calls[0].function %}
    {{- header('assistant') }}{{ {"name": call.name, "parameters": call.arguments} | tojson }}{{ '<|eom_id|>' }}
  {%- else %}
    {{- header(m.role) }}{{ m.content | trim }}{{ '<|eot_id|>' }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}`;

const HARMONY = String.raw`
{%- if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}
{%- set asked = namespace(tool='') %}
{%- for m in messages %}
  {%- if m.tool_calls %}
    {%- set asked.tool = m.tool_calls[0].function.name %}
    {{- '<|start|>assistant to=functions.' + asked.tool }}<|channel|>commentary json<|message|>
    {{- m.tool_calls[0].function.arguments | tojson }}<|call|>
  {%- elif m.role == 'tool' %}<|start|>functions.{{ asked.tool }} to=assistant<|message|>{{ m.content }}<|end|>
  {%- elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>
    {{- m.content + ('<|return|>' if loop.last else '<|end|>') }}
  {%- else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{% endif %}`;

// Like the real one, it opens results only once, takes arguments only as text, and reasons only after a user message.
const DEEPSEEK = String.raw`
{%- set seen = namespace(results=false) %}
{%- for m in messages %}
  {%- if m.role == 'tool' %}
    {%- if not seen.results %}<｜tool▁outputs▁begin｜>{% set seen.results = true %}{% endif %}
    {{- m.content }}<｜tool▁output▁end｜>
  {%- elif m.role == 'assistant' %}<｜Assistant｜>{{ m.content }}
    {%- for call in m.tool_calls %}
      {%- if '::' in call.function.name %}{{ raise_exception('No such namespace') }}{% endif %}
      {{- '<｜tool▁call▁begin｜>' + call.function.name + '<｜tool▁sep｜>' + call.function.arguments + '<｜tool▁call▁end｜>' }}
    {%- endfor %}<｜end▁of▁sentence｜>
  {%- else %}<｜User｜>{{ m.content }}
  {%- endif %}
{%- endfor %}
{%- if add_generation_prompt and messages[-1].role == 'user' %}<｜Assistant｜><think>{% endif %}`;

const KIMI = String.raw`
{%- for m in messages %}<|im_middle|>
  {%- if m.role == 'tool' %}Return of {{ m.tool_call_id + ' ' }}{% endif %}
  {{- m.content }}
  {%- for call in m.tool_calls %}
    {{- '<|tool_call_begin|>' + call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>
  {%- endfor %}<|im_end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_middle|>{% endif %}`;

const KIMI_K3 = String.raw`
{%- for m in messages %}<|open|>message role="{{ m.role }}"<|sep|>{{ m.content }}<|close|>message<|sep|><|end_of_msg|>{% endfor %}
{%- if add_generation_prompt %}<|open|>message role="assistant"<|sep|><|open|>think<|sep|>{% endif %}`;

// As in the real vocabularies, these are added tokens that are not flagged special.
const TAGS = ['<think>', '</think>', '<tool_call>', '</tool_call>', '<tool_response>', '</tool_response>'];

const FAMILIES = {
  chatml: { template: CHATML, stops: ['<|im_end|>', '<|endoftext|>'], special: ['<|im_start|>'], tags: TAGS },
  glm: {
    template: GLM,
    stops: ['<|endoftext|>', '<|user|>', '<|observation|>'],
    special: ['[gMASK]', '<sop>', '<|system|>', '<|assistant|>'],
    tags: [...TAGS, '<arg_key>', '</arg_key>', '<arg_value>', '</arg_value>'],
  },
  llama: {
    template: LLAMA,
    stops: ['<|eot_id|>', '<|eom_id|>', '<|end_of_text|>'],
    special: ['<|begin_of_text|>', '<|start_header_id|>', '<|end_header_id|>'],
    tags: [],
  },
  harmony: {
    template: HARMONY,
    stops: ['<|return|>', '<|call|>'],
    special: ['<|start|>', '<|end|>', '<|channel|>', '<|message|>', '<|constrain|>'],
    tags: [],
  },
  deepseek: {
    template: DEEPSEEK,
    stops: ['<｜end▁of▁sentence｜>'],
    special: [],
    tags: ['<think>', '</think>', '｜DSML｜', ...DEEPSEEK.match(/<｜(?!end).*?｜>/g)].filter(
      (tag, index, all) => all.indexOf(tag) === index,
    ),
  },
  kimi: {
    template: KIMI,
    stops: ['<|im_end|>'],
    special: ['<|im_middle|>'],
    tags: ['<|tool_call_begin|>', '<|tool_call_argument_begin|>', '<|tool_call_end|>'],
  },
  kimi_k3: {
    template: KIMI_K3,
    stops: ['<|end_of_msg|>'],
    special: ['<|open|>', '<|close|>', '<|sep|>'],
    tags: [],
  },
};

// Ċ is a newline and Ġ a space.
const MERGES = ['h e', 't he', 'Ġ the', 'l s', 'e c', 'h o', 'ec ho', 'i n', 'Ċ Ċ', 'Ġ Ġ'];

/**
 * Writes a tiny tokenizer into `dir`. Ids 0 to 255 are the bytes, so `[...Buffer.from(text)]` is a valid sampling of
 * any text; "the", "ls" and "echo" have merges, so such a sampling re-encodes differently.
 */
export function writeTokenizer(dir: string, family: Family) {
  const { template, stops, special, tags } = FAMILIES[family];
  const pieces = [...byteAlphabet(), ...MERGES.map((merge) => merge.replace(' ', ''))];
  const added = [...stops, ...special, ...tags].map((content, i) => ({
    id: pieces.length + i,
    content,
    special: i < stops.length + special.length,
    normalized: false,
    lstrip: false,
    rstrip: false,
    single_word: false,
  }));
  const ids = Object.fromEntries(added.map(({ content, id }) => [content, id]));
  const byteLevel = { type: 'ByteLevel', add_prefix_space: false, trim_offsets: false, use_regex: true };
  const tokenizer = {
    version: '1.0',
    added_tokens: added,
    normalizer: null,
    pre_tokenizer: byteLevel,
    post_processor: null,
    decoder: byteLevel,
    model: { type: 'BPE', vocab: Object.fromEntries(pieces.map((piece, id) => [piece, id])), merges: MERGES },
  };
  const files = {
    'tokenizer.json': JSON.stringify(tokenizer),
    'tokenizer_config.json': JSON.stringify({
      eos_token: stops[0],
      bos_token: family === 'llama' ? special[0] : null,
    }),
    'generation_config.json': JSON.stringify({ eos_token_id: stops.map((stop) => ids[stop]) }),
    'chat_template.jinja': template.trimStart(),
  };
  mkdirSync(dir, { recursive: true });
  for (const [name, text] of Object.entries(files)) writeFileSync(join(dir, name), text);

  // eslint-disable-next-line @typescript-eslint/no-require-imports
  const { Tokenizer } = require('@huggingface/tokenizers');
  const plain = new Tokenizer(tokenizer, {});
  return {
    /** The id of each added token, by its text. */
    ids,
    template: files['chat_template.jinja'],
    /** The library's own encoding, in which every added token counts. */
    encode: (text: string): number[] => plain.encode(text, { add_special_tokens: false }).ids,
    decode: (tokens: number[]): string => plain.decode(tokens, { clean_up_tokenization_spaces: false }),
  };
}
