/** Parses a template for PythonInterpreter. */
import { COMPARISONS } from './builtins';
import { parse, tokenize, type Node, type Token } from './library';

const BLOCKS = ['body', 'alternate', 'defaultBlock'];
const UNPRINTED = /^(StringLiteral|If|For|Set|Macro|(Call|Filter)Statement|Comment|Break|Continue)$/;

const filtered = (operand: Node | undefined, value: string): Node => ({
  type: 'FilterExpression',
  operand,
  filter: { type: 'Identifier', value },
});

/** The library's parser has no tests with an argument, so `x is sameas y` becomes the filter `x | is('sameas', y)`. */
function withTestsAsFilters(tokens: Token[]): Token[] {
  const token = (type: string, value = ''): Token => ({ type, value });
  const word = (at: number): string => (tokens[at]?.type === 'Identifier' ? tokens[at].value : '');
  for (let at = 0; at < tokens.length; at++) {
    const test = at + (word(at + 1) === 'not' ? 2 : 1);
    if (word(at) !== 'is' || !Object.hasOwn(COMPARISONS, word(test))) continue;
    const isBracketed = tokens[test + 1]?.type === 'OpenParen';
    let end = test + 2;
    while (!isBracketed && tokens[end]?.type === 'Dot') end += 2;
    const name = token('Identifier', test === at + 1 ? 'is' : 'is not');
    const call = [
      token('Pipe'),
      name,
      token('OpenParen'),
      token('StringLiteral', word(test)),
      token('Comma'),
    ];
    const argument = isBracketed ? [] : [...tokens.slice(test + 1, end), token('CloseParen')];
    tokens.splice(at, end - at, ...call, ...argument);
  }
  return tokens;
}

/** The library prints and loops without asking the interpreter, so those values go through `string` and `list`. */
function rewrite(node: unknown): void {
  if (typeof node !== 'object' || node === null) return;
  for (const [key, child] of Object.entries(node)) {
    rewrite(child);
    if (!BLOCKS.includes(key) || !Array.isArray(child)) continue;
    const printed = (child as Node[]).map((each) =>
      UNPRINTED.test(each.type) ? each : filtered(each, 'string'),
    );
    Object.assign(node, { [key]: printed });
  }
  const { iterable } = node as Node;
  if (iterable?.type === 'SelectExpression') iterable.lhs = filtered(iterable.lhs, 'list');
  else if (iterable) Object.assign(node, { iterable: filtered(iterable, 'list') });
}

/** `trimsBlocks` is Jinja2's `trim_blocks` and `lstrip_blocks`, which chat templates have on. */
export function compile(source: string, trimsBlocks: boolean): Node {
  const options = { trim_blocks: trimsBlocks, lstrip_blocks: trimsBlocks };
  const program = parse(withTestsAsFilters(tokenize(source.replace(/\r\n?/g, '\n'), options)));
  rewrite(program);
  return program;
}
