/** A call of `bash` with the given arguments, as each format writes it. */
import type { ToolFormat } from '../../../../core/request';

const json = JSON.stringify;
const pairs = (values: object, write: (key: string, text: string, isString: boolean) => string) =>
  Object.entries(values)
    .map(([key, value]) =>
      write(key, typeof value === 'string' ? value : json(value), typeof value === 'string'),
    )
    .join('');

export const WRITERS: Record<ToolFormat, (values: object) => string> = {
  hermes: (values) => `<tool_call>\n${json({ name: 'bash', arguments: values })}\n</tool_call>`,
  qwen3_coder: (values) =>
    `<tool_call>\n<function=bash>\n${pairs(values, (k, v) => `<parameter=${k}>\n${v}\n</parameter>\n`)}</function>\n</tool_call>`,
  glm: (values) =>
    `<tool_call>bash\n${pairs(values, (k, v) => `<arg_key>${k}</arg_key>\n<arg_value>${v}</arg_value>\n`)}</tool_call>`,
  llama3: (values) => `<|python_tag|>${json({ name: 'bash', parameters: values })}`,
  harmony: (values) =>
    `<|start|>assistant<|channel|>commentary to=functions.bash <|constrain|>json<|message|>${json(values)}`,
  deepseek_v3: (values) => `<｜tool▁call▁begin｜>bash<｜tool▁sep｜>${json(values)}<｜tool▁call▁end｜>`,
  deepseek_dsml: (values) =>
    `<｜DSML｜invoke name="bash">\n${pairs(values, (k, v, isString) => `<｜DSML｜parameter name="${k}" string="${isString}">${v}</｜DSML｜parameter>\n`)}</｜DSML｜invoke>`,
  kimi_k2: (values) =>
    `<|tool_call_begin|>functions.bash:0<|tool_call_argument_begin|>${json(values)}<|tool_call_end|>`,
  kimi_k3: (values) =>
    `<|open|>call tool="bash" index="1"<|sep|>${pairs(values, (k, v, isString) => `<|open|>argument key="${k}" type="${isString ? 'string' : 'object'}"<|sep|>${v}<|close|>argument<|sep|>`)}<|close|>call<|sep|>`,
};
