/**
 * Renders as Jinja2 does with its default settings and StrictUndefined, which is how mini-swe-agent calls it.
 */
import { compile } from '../../policy/tokens/jinja/compile';
import { PythonInterpreter } from '../../policy/tokens/jinja/interpreter';
import type { Boxed, Node, Scope } from '../../policy/tokens/jinja/library';

function unboxed({ value }: Boxed): unknown {
  if (Array.isArray(value)) return (value as Boxed[]).map(unboxed);
  if (!(value instanceof Map)) return value ?? null;
  const entries = [...(value as Map<string, Boxed>)].sort(([a], [b]) => (a < b ? -1 : 1));
  return Object.fromEntries(entries.map(([key, item]) => [key, unboxed(item)]));
}

/** Sorted keys, Python's spacing, and escapes for all that is not ASCII or could end an HTML tag. */
function toJson(boxed: Boxed, indent: number | undefined): string {
  const spread = JSON.stringify(unboxed(boxed), null, indent ?? 1);
  const text = indent === undefined ? spread.replace(/(,?)\n */g, (_, comma) => (comma ? ', ' : '')) : spread;
  return text.replace(
    /[<>&'\x7f-\uffff]/g,
    (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

const nameOf = ({ value, object, property }: Node): string =>
  object && property ? `${nameOf(object)}.${nameOf(property)}` : typeof value === 'string' ? value : '…';

class StrictInterpreter extends PythonInterpreter {
  /** The operands of tests and of `default`, which may be undefined. */
  private readonly excused = new Set<Node>();

  override evaluate(node: Node | undefined, scope: Scope): Boxed {
    const filter = (node?.filter?.callee ?? node?.filter)?.value;
    if (node?.operand && (node.type === 'TestExpression' || filter === 'default'))
      this.excused.add(node.operand);
    if (node?.operand && filter === 'tojson') {
      const [given] = node.filter?.args ?? [];
      const indent = given && Number(this.evaluate(given.key ? (given.value as Node) : given, scope).value);
      const value = toJson(this.evaluate(node.operand, scope), indent);
      return super.evaluate({ type: 'StringLiteral', value }, scope);
    }
    const result = super.evaluate(node, scope);
    const isLookup = node?.type === 'Identifier' || node?.type === 'MemberExpression';
    if (isLookup && result.type === 'UndefinedValue' && !this.excused.has(node))
      throw new Error(`'${nameOf(node)}' is undefined`);
    return result;
  }
}

export type Render = (variables: Record<string, unknown>) => string;

export function compileJinja(source: string): Render {
  const program = compile(source, false);
  return (variables) => new StrictInterpreter().render(program, variables);
}
