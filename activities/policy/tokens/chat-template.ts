import type { ToolFormat } from '../../../core/request';
import type { Message } from '../../../core/trajectory';
import { compile } from './jinja/compile';
import { PythonInterpreter } from './jinja/interpreter';
import { Template, type Node } from './jinja/library';
import { asObject } from './tool-arguments';

/** What the source of a template holds if it writes calls in each format. The first that fits counts. */
const SIGNS: [ToolFormat, ...string[]][] = [
  ['harmony', '<|channel|>commentary', '<|call|>'],
  ['deepseek_dsml', '｜DSML｜'],
  ['deepseek_v3', '<｜tool▁call▁begin｜>'],
  ['kimi_k2', '<|tool_call_argument_begin|>'],
  ['kimi_k3', '<|open|>', '<|end_of_msg|>'],
  ['glm', '<tool_call>', '<arg_key>'],
  ['qwen3_coder', '<tool_call>', '<function='],
  ['hermes', '<tool_call>'],
  ['llama3', '<|start_header_id|>', '"parameters": '],
];

const FUNCTIONS = {
  raise_exception(message: string): never {
    throw new Error(message);
  },
  // The library has it, but does not export it.
  strftime_now: (format: string): string => new Template('{{ strftime_now(format) }}').render({ format }),
};

/** A Jinja chat template, given the variables that `transformers` gives it. */
export class ChatTemplate {
  readonly toolFormat: ToolFormat | undefined;
  private readonly program: Node;

  constructor(
    readonly source: string,
    private readonly variables: Record<string, unknown>,
  ) {
    this.program = compile(source, true);
    this.toolFormat = SIGNS.find(([, ...signs]) => signs.every((sign) => source.includes(sign)))?.[0];
  }

  render(messages: Message[], tools?: object[], generationPrompt = true): string {
    const run = (conversation: Message[]): string =>
      new PythonInterpreter().render(this.program, {
        ...FUNCTIONS,
        ...this.variables,
        messages: conversation,
        tools: tools?.length ? tools : null,
        documents: null,
        add_generation_prompt: generationPrompt,
      });
    try {
      return run(messages);
    } catch (error) {
      // DeepSeek V3's templates take a call's arguments only as JSON text.
      try {
        return run(messages.map(withArgumentsAsText));
      } catch {
        throw error;
      }
    }
  }
}

function withArgumentsAsText(message: Message): Message {
  if (!Array.isArray(message.tool_calls)) return message;
  const tool_calls = message.tool_calls.map((call: unknown) => {
    const called = asObject(asObject(call)?.function);
    if (!asObject(called?.arguments)) return call;
    return { ...asObject(call), function: { ...called, arguments: JSON.stringify(called?.arguments) } };
  });
  return { ...message, tool_calls };
}
