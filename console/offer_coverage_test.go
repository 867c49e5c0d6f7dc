//go:build unix

package console

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// commandFormatters has the program of each method that formats a command line.
var commandFormatters = map[string]string{"formatShardjob": "shardjob", "formatShardjobArguments": "shardjob", "formatEtcdctl": "etcdctl"}

// checkOfferCoverage fails for each command in the package's source that matches none of executed. A command is a call
// of one of commandFormatters, whose literals must be words of one line, or a description.
func checkOfferCoverage(t *testing.T, executed []offer) {
	positions, files := token.NewFileSet(), []*ast.File{}
	for _, name := range must(filepath.Glob("*.go")) {
		if !strings.HasSuffix(name, "_test.go") {
			files = append(files, must(parser.ParseFile(positions, name, nil, 0)))
		}
	}
	commandCount := 0
	require := func(node ast.Node, match func(o offer, literal string) bool) {
		literals := listStringLiterals(node)
		commandCount++
		if !slices.ContainsFunc(executed, func(o offer) bool {
			return !slices.ContainsFunc(literals, func(literal string) bool { return !match(o, literal) })
		}) {
			t.Errorf("%v: no state offers the command with %q; add one to offerStates", positions.Position(node.Pos()), literals)
		}
	}
	descriptionIndexes := findDescriptionParameters(files)
	for _, file := range files {
		for node := range ast.Preorder(file) {
			for _, description := range listDescriptions(node, descriptionIndexes) {
				require(description, func(o offer, literal string) bool { return strings.Contains(o.description, literal) })
			}
			if call, isCall := node.(*ast.CallExpr); isCall && commandFormatters[getName(call.Fun)] != "" {
				require(call, func(o offer, literal string) bool {
					return o.getProgram() == commandFormatters[getName(call.Fun)] && (literal == "" || strings.Contains(o.line+" ", " "+literal+" "))
				})
			}
		}
	}
	if commandCount < len(offerEffects) {
		t.Errorf("found %d commands in the source, and offerEffects has %d", commandCount, len(offerEffects))
	}
}

func getName(expression ast.Expr) string {
	switch expression := expression.(type) {
	case *ast.Ident:
		return expression.Name
	case *ast.SelectorExpr:
		return expression.Sel.Name
	}
	return ""
}

func listStringLiterals(root ast.Node) (literals []string) {
	for node := range ast.Preorder(root) {
		if literal, isLiteral := node.(*ast.BasicLit); isLiteral && literal.Kind == token.STRING {
			literals = append(literals, must(strconv.Unquote(literal.Value)))
		}
	}
	return literals
}

// findDescriptionParameters returns, by name, the index of the parameter "description" of each closure, and of each
// function that returns a command.
func findDescriptionParameters(files []*ast.File) map[string]int {
	indexes := map[string]int{}
	add := func(function string, signature *ast.FuncType) {
		index := 0
		for _, field := range signature.Params.List {
			for _, name := range field.Names {
				if name.Name == "description" {
					indexes[function] = index
				}
				index++
			}
		}
	}
	for _, file := range files {
		for node := range ast.Preorder(file) {
			switch node := node.(type) {
			case *ast.FuncDecl:
				if results := node.Type.Results; results != nil && getName(results.List[0].Type) == "command" {
					add(node.Name.Name, node.Type)
				}
			case *ast.AssignStmt:
				if function, isFunction := node.Rhs[0].(*ast.FuncLit); isFunction {
					add(getName(node.Lhs[0]), function.Type)
				}
			}
		}
	}
	return indexes
}

// listDescriptions returns the expressions directly in node that describe a command.
func listDescriptions(node ast.Node, parameterIndexes map[string]int) (descriptions []ast.Expr) {
	addField := func(literal *ast.CompositeLit) {
		if len(literal.Elts) == 0 {
			return
		}
		if field, hasKey := literal.Elts[0].(*ast.KeyValueExpr); hasKey {
			descriptions = append(descriptions, field.Value)
		} else {
			descriptions = append(descriptions, literal.Elts[0])
		}
	}
	switch node := node.(type) {
	case *ast.CompositeLit:
		if getName(node.Type) == "command" {
			addField(node)
		} else if slice, isSlice := node.Type.(*ast.ArrayType); isSlice && getName(slice.Elt) == "command" {
			for _, element := range node.Elts {
				if literal, isLiteral := element.(*ast.CompositeLit); isLiteral {
					addField(literal)
				}
			}
		}
	case *ast.AssignStmt:
		if getName(node.Lhs[0]) == "description" {
			return node.Rhs[:1]
		}
	case *ast.CallExpr:
		if index, hasParameter := parameterIndexes[getName(node.Fun)]; hasParameter && index < len(node.Args) {
			return node.Args[index : index+1]
		}
	}
	return descriptions
}
